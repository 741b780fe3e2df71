// gRPC 1.51 takes in all of a message, of up to 4 GiB, before it looks at its size. So a Transport
// asks the kernel how much each connection has brought since its last whole message. This is
// internal to the Transport.

#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <tuple>

#include "common/transport/frame.h"

namespace gradwire {

// Names a TCP connection.
struct TcpLink {
  // The peer is the other end's address, in numbers.
  std::string peer;
  // A client's stream has a connection to itself, and is named here. On a server this is 0.
  StreamId client = 0;

  bool operator<(const TcpLink& other) const {
    return std::tie(peer, client) < std::tie(other.peer, other.client);
  }
};

// Finds the connections that are bringing a message past the size limit.
class IntakeWatch {
 public:
  // Sets the port on which the server's links are accepted.
  void SetServerPort(int port) { server_port_ = port; }

  // `messages` counts those that have come over each link. Between two calls the Transport must
  // have taken all that gRPC had ready at the first. Returns the links that are in the middle of a
  // message which is too large.
  std::set<TcpLink> Offenders(const std::map<TcpLink, uint64_t>& messages);
  // Returns gRPC's socket for the link, or -1 if Offenders has had no reason or no way to find it.
  int SocketOf(const TcpLink& link) const;

 private:
  struct Connection {
    uint64_t messages = 0;
    // This is gRPC's socket once it has been looked for, or -1 unless exactly one fitted.
    std::optional<int> socket;
    // gRPC had read this many bytes when the connection was first seen with this many messages.
    std::optional<uint64_t> mark;
    // The connection was past the limit at the previous check too.
    bool suspect = false;
  };

  void FindSockets();

  int server_port_ = 0;
  std::map<TcpLink, Connection> connections_;
};

}  // namespace gradwire
