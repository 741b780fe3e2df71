#include "common/http/connection.h"

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "common/base/report.h"

namespace gradwire::http {
namespace {

constexpr size_t kMaxHeadBytes = 32'000, kMaxPathBytes = 1024;
constexpr int kHeadSeconds = 10, kBodySeconds = 30, kIdleSeconds = 75;

using Handling = httplib::Server::HandlerResponse;

void Fill(Response from, httplib::Response& to) {
  to.status = from.status;
  to.body = std::move(from.body);
  if (!from.content_type.empty()) to.set_header("Content-Type", from.content_type);
  for (const auto& [name, value] : from.headers) to.set_header(name, value);
}

bool HasBody(const httplib::Request& request) {
  return request.has_header("Transfer-Encoding") ||
         (request.has_header("Content-Length") &&
          request.get_header_value("Content-Length") != "0");
}

}  // namespace

Connection::Connection(const Setup& setup, Descriptor socket)
    : setup_(setup), stream_(std::move(socket), setup.stop) {
  set_expect_100_continue_handler([this](const httplib::Request&, httplib::Response& response) {
    if (!refusal_) return 100;
    answered_ = true;
    Fill(*refusal_, response);
    return response.status;
  });
  set_pre_routing_handler([this](const httplib::Request& request, httplib::Response& response) {
    answered_ = true;
    if (!refusal_ && request.method == "POST" && HasBody(request)) return Handling::Unhandled;
    stays_open_ = !refusal_ && !HasBody(request);
    Fill(refusal_ ? *refusal_ : Answer(request, ""), response);
    return Handling::Handled;
  });
  Post("[\\s\\S]*", [this](const httplib::Request& request, httplib::Response& response,
                           const httplib::ContentReader& read) {
    Fill(ReadAndAnswer(request, read), response);
  });
  set_error_handler(HandlerWithResponse([this](const auto&, httplib::Response& response) {
    if (answered_) return Handling::Unhandled;
    Fill(RefuseUnreadable(false), response);
    return Handling::Handled;
  }));
  set_post_routing_handler([this](const httplib::Request&, httplib::Response& response) {
    response.headers.erase("Keep-Alive");
    if (!stays_open_ && !response.has_header("Connection"))
      response.set_header("Connection", "close");
    if (!response.has_header("Content-Length"))
      response.set_header("Content-Length", absl::StrCat(response.body.size()));
  });
}

template <typename Self>
void Connection::ServeOne(Self& self) {
  bool client_closes = false;
  const std::function<void(httplib::Request&)> screen = std::bind_front(&Self::Screen, &self);
  if constexpr (requires { self.process_request(self.stream_, false, client_closes, screen); }) {
    self.process_request(self.stream_, false, client_closes, screen);
  } else {
    self.process_request(self.stream_, "", 0, "", 0, false, client_closes, screen);
  }
  self.stays_open_ &= !client_closes;
}

void Connection::Serve() {
  if (!stream_.AwaitRequest(kHeadSeconds)) return;
  uses_tls_ = stream_.AcceptTls(setup_.tls);
  if (!uses_tls_) {
    const absl::StatusOr<PeerUser> user = FindPeerUser(stream_.own(), stream_.peer());
    peer_verdict_ = setup_.access.CheckUnencrypted(stream_.peer(), user);
    if (!peer_verdict_.ok() && setup_.tls != nullptr)
      peer_verdict_ = Refused("use https and a client certificate here");
  }
  do {
    refusal_.reset();
    answered_ = stays_open_ = false;
    stream_.Limit(kMaxHeadBytes, kHeadSeconds);
    ServeOne(*this);
    stream_.Limit(0, kBodySeconds);
    if (!stream_.Flush()) return;
  } while (stays_open_ && stream_.AwaitRequest(kIdleSeconds));
  stream_.Close();
}

void Connection::Screen(httplib::Request& request) {
  refusal_ = FindFault(request);
  // httplib would otherwise cut or compress the response, and take the body for a form.
  request.ranges.clear();
  request.headers.erase("Accept-Encoding");
  request.headers.erase("Content-Type");
  // A body in chunks has their sizes between them.
  stream_.Limit(2 * setup_.service.max_body_bytes(), kBodySeconds);
}

std::optional<Response> Connection::FindFault(const httplib::Request& request) const {
  Service& service = setup_.service;
  absl::Status admitted = peer_verdict_;
  admitted.Update(setup_.access.Admit(request.get_header_value("Authorization"), uses_tls_));
  if (!admitted.ok()) {
    Response refusal = service.Refuse(401, admitted.message());
    refusal.headers.emplace_back("WWW-Authenticate", "Bearer");
    return refusal;
  }
  if (request.path.size() > kMaxPathBytes)
    return service.Refuse(414, absl::StrCat("a path has ", kMaxPathBytes, " bytes at most"));
  const std::string length = request.get_header_value("Content-Length");
  const size_t lengths = request.get_header_value_count("Content-Length");
  const size_t codings = request.get_header_value_count("Transfer-Encoding");
  if (lengths + codings > 1 || !std::ranges::all_of(length, absl::ascii_isdigit) ||
      (codings > 0 &&
       !absl::EqualsIgnoreCase(request.get_header_value("Transfer-Encoding"), "chunked"))) {
    return service.Refuse(400, "a body needs one Content-Length, or Transfer-Encoding: chunked");
  }
  uint64_t bytes = 0;
  if (lengths > 0 && (!absl::SimpleAtoi(length, &bytes) || bytes > service.max_body_bytes()))
    return RefuseLargeBody();
  return std::nullopt;
}

Response Connection::ReadAndAnswer(const httplib::Request& request,
                                   const httplib::ContentReader& read) {
  std::string body;
  bool fits = true;
  stays_open_ = read([&](const char* data, size_t size) {
    fits = body.size() + size <= setup_.service.max_body_bytes();
    if (fits) body.append(data, size);
    return fits;
  });
  if (stays_open_) return Answer(request, std::move(body));
  return fits ? RefuseUnreadable(true) : RefuseLargeBody();
}

Response Connection::Answer(const httplib::Request& request, std::string body) const {
  Request own{request.method, request.path, {}, std::move(body)};
  for (const auto& [name, value] : request.headers)
    own.headers.emplace_back(absl::AsciiStrToLower(name), value);
  return setup_.service.Answer(own);
}

Response Connection::RefuseLargeBody() const {
  return setup_.service.Refuse(
      413, "a request's body has " + FormatBytes(setup_.service.max_body_bytes()) + " at most");
}

Response Connection::RefuseUnreadable(bool in_body) const {
  Service& service = setup_.service;
  if (stream_.ran_out_of_time()) {
    return service.Refuse(408, absl::StrCat("a request's head must arrive within ", kHeadSeconds,
                                            " s, and its body within ", kBodySeconds, " s"));
  }
  if (!stream_.ran_out_of_bytes()) {
    return service.Refuse(400, in_body ? "the body is cut short, or is not encoded as its head says"
                                       : "this is not an HTTP/1.1 request, or a line is over 8 kB");
  }
  if (in_body) return RefuseLargeBody();
  return service.Refuse(431, "a request's head has " + FormatBytes(kMaxHeadBytes) + " at most");
}

}  // namespace gradwire::http
