// What a program gives to an http::Server.

#pragma once

#include <string>
#include <utility>
#include <vector>

#include "absl/strings/string_view.h"

namespace gradwire::http {

using Headers = std::vector<std::pair<std::string, std::string>>;

struct Request {
  std::string method;
  // It is decoded, and has no query.
  std::string path;
  // Their names are in lower case.
  Headers headers;
  // It is unpacked, if it came compressed.
  std::string body;
};

struct Response {
  int status = 200;
  std::string content_type;
  std::string body;
  Headers headers;
};

inline constexpr char kPrometheusText[] = "text/plain; version=0.0.4; charset=utf-8";

// Several threads call it at once.
class Service {
 public:
  virtual ~Service() = default;

  // Answers a request from a client that has been admitted.
  virtual Response Answer(const Request& request) = 0;
  // Makes the response to a request that the server has refused by itself.
  virtual Response Refuse(int status, absl::string_view reason) = 0;
  // A larger body is refused, before it is read if its size is declared.
  virtual size_t max_body_bytes() const = 0;
};

}  // namespace gradwire::http
