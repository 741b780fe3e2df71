// The plain TCP sockets under a Transport. None of them blocks.

#pragma once

#include <sys/socket.h>

#include <string>
#include <vector>

#include "common/transport/endpoint.h"

namespace gradwire {

struct SocketAddress {
  sockaddr_storage storage{};
  socklen_t size = 0;

  const sockaddr* get() const { return reinterpret_cast<const sockaddr*>(&storage); }
};

// Returns whether the host is an IP address, which needs no name service.
bool IsNumeric(const std::string& host);

// Returns at least one address. The error is the resolver's own text.
absl::StatusOr<std::vector<SocketAddress>> Resolve(const Endpoint& endpoint);

// Returns a socket for the address's family, which sends small messages at once. If it is not
// valid, errno says why.
Descriptor NewTcpSocket(const SocketAddress& address);

// Listens on one port at all of the host's addresses, and for 0.0.0.0 or :: in both families. Port
// 0 lets the kernel choose.
absl::StatusOr<std::vector<Descriptor>> ListenOn(const Endpoint& endpoint);

// Sends a message that is short enough for a new socket's buffer. False means that it has broken.
bool SendShort(int socket, absl::string_view message);

// Appends what has arrived, until `message` has `size` bytes. False means that the peer is gone.
bool ReceiveUpTo(int socket, size_t size, std::string& message);

}  // namespace gradwire
