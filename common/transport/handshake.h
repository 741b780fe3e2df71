// What two of Gradwire's processes say on a new TCP connection, before it carries frames.
//
// Each sends a greeting with its version, its settings and a nonce, the client first. The two go no
// further unless their versions are the same, and the server's greeting may hold a refusal. If the
// job has a token, the client and then the server sign both greetings with the job's key. A third
// signature, which is not sent here, is the ticket for the client's one call.
//
// If both sides allow the connection to stay unencrypted and agree on a direct method, it becomes a
// DirectChannel. If they agree on none, a gRPC call uses it. To encrypt, the client makes a second
// connection with TLS, since gRPC cannot start TLS on a connection that it is handed.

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
  // The connection is to carry frames with no gRPC.
  bool direct = false;
  // The ticket is an `authorization` header that admits one call. It is empty with no token.
  std::string ticket;
  // The server's certificate must have this digest. It is empty if the user has given none.
  std::string certificate;
};

// Sends a message on the connection, and returns a reply of the same size.
using RoundTrip = std::function<absl::StatusOr<std::string>(const std::string& message)>;

// Makes the client's side of the handshake. FAILED_PRECONDITION means that the server is of another
// release, and UNAUTHENTICATED that one side does not admit the other.
// `direct_method` is the method that this side can call or serve with no gRPC, or else empty.
absl::StatusOr<Terms> GreetServer(const Access& access, const std::string& direct_method,
                                  int socket, const RoundTrip& round_trip);

// Makes the server's side of the handshake. It neither reads from the socket nor writes to it.
class ServerHandshake {
 public:
  ServerHandshake(const Access& access, const std::string& direct_method, int socket)
      : access_(access), direct_method_(direct_method), socket_(socket) {}

  // Returns the size of the client's next message.
  size_t expected_bytes() const;
  // Returns the reply to that message.
  std::string Answer(const std::string& message);
  // The outcome is empty until the last reply has been made.
  const std::optional<absl::StatusOr<Terms>>& outcome() const { return outcome_; }

 private:
  std::string AnswerGreeting(const std::string& message);

  const Access& access_;
  const std::string& direct_method_;
  const int socket_;
  // The transcript has both greetings, once they have been exchanged.
  std::string transcript_;
  Terms terms_;
  std::optional<absl::StatusOr<Terms>> outcome_;
};

}  // namespace gradwire
