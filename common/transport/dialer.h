// Opens a client's connection. This is internal to the Transport.

#pragma once

#include <atomic>
#include <string>

#include "common/transport/handshake.h"

namespace gradwire {

// A connection whose handshake is done.
struct Dialed {
  Descriptor socket;
  // The server's address is in numbers here, not a name.
  Endpoint server;
  Terms terms;
};

// Resolves the address as other programs do, with getaddrinfo, connects to the first of its hosts
// that accepts, and makes the handshake. It blocks until that is done, or until shortly after
// `cancelled` is set. UNAVAILABLE means that another attempt may succeed. `direct_method` is
// GreetServer's.
absl::StatusOr<Dialed> Dial(const std::string& address, const Access& access,
                            const std::string& direct_method, const std::atomic<bool>& cancelled);

}  // namespace gradwire
