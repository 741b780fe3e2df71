#pragma once

#include <optional>

#include "common/http/service.h"
#include "common/http/socket_stream.h"
#include "common/transport/access.h"

namespace gradwire::http {

// Serves the requests of one client, one after another. httplib reads and writes the messages, and
// this class decides who is admitted, what a request may take, and when the connection ends.
class Connection : private httplib::Server {
 public:
  // What all connections share. It must outlive them.
  struct Setup {
    Service& service;
    const Access& access;
    // Null if there is neither a token nor a certificate.
    SSL_CTX* tls = nullptr;
    // It becomes readable when the server stops.
    int stop = -1;
  };

  Connection(const Setup& setup, Descriptor socket);

  // Returns when the connection has ended.
  void Serve();

 private:
  // Reads one request and writes its response. It is a template because httplib's versions differ.
  template <typename Self>
  static void ServeOne(Self& self);
  // Judges a request by its head, before any of its body is read.
  void Screen(httplib::Request& request);
  std::optional<Response> FindFault(const httplib::Request& request) const;
  Response ReadAndAnswer(const httplib::Request& request, const httplib::ContentReader& read);
  Response Answer(const httplib::Request& request, std::string body) const;
  Response RefuseLargeBody() const;
  // The refusal of a head or a body that httplib could not read.
  Response RefuseUnreadable(bool in_body) const;

  const Setup& setup_;
  SocketStream stream_;
  bool uses_tls_ = false;
  // Whether a client without TLS may be served at all.
  absl::Status peer_verdict_;

  // These are about the present request. The connection stays open only once all of it is read.
  std::optional<Response> refusal_;
  bool answered_ = false;
  bool stays_open_ = false;
};

}  // namespace gradwire::http
