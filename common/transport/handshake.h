// What two of Gradwire's processes say on a new TCP connection, before gRPC gets it.
//
// Each sends a greeting with its settings and a nonce, the client first. The server's greeting may
// hold a refusal. If the job has a token, the client and then the server sign both greetings with
// the job's key. A third signature, which is not sent here, is the ticket for the client's one
// call.
//
// The call uses this connection if both sides allow it to stay unencrypted. Otherwise the client
// makes a second one with TLS, since gRPC cannot start TLS on a connection that it is handed.

#pragma once

#include <functional>
#include <optional>
#include <string>

#include "common/transport/access.h"

namespace gradwire {

// A greeting begins with this byte, with which neither HTTP/2 nor TLS does.
inline constexpr char kGreetingStart = '\x89';

// What a handshake has settled.
struct Terms {
  bool encrypted = false;
  // The `authorization` header that admits one call. It is empty if the job has no token.
  std::string ticket;
  // The digest of the server's own certificate, or empty if it has none.
  std::string certificate;
};

// Sends a message on the connection, and returns a reply of the same size.
using RoundTrip = std::function<absl::StatusOr<std::string>(const std::string& message)>;

// The client's side. UNAUTHENTICATED means that the server has answered, and that one side refuses
// the other.
absl::StatusOr<Terms> GreetServer(const Access& access, int socket, const RoundTrip& round_trip);

// The server's side. It neither reads from the socket nor writes to it.
class ServerHandshake {
 public:
  ServerHandshake(const Access& access, int socket) : access_(access), socket_(socket) {}

  // The size of the client's next message.
  size_t expected_bytes() const;
  // Returns the reply to that message.
  std::string Answer(const std::string& message);
  // Empty until the last reply has been made.
  const std::optional<absl::StatusOr<Terms>>& outcome() const { return outcome_; }

 private:
  std::string AnswerGreeting(const std::string& message);

  const Access& access_;
  const int socket_;
  // Both greetings, once they have been exchanged.
  std::string transcript_;
  Terms terms_;
  std::optional<absl::StatusOr<Terms>> outcome_;
};

}  // namespace gradwire
