// gRPC 1.51 takes in all of a message, of up to 4 GiB, before it looks at its size. So a Transport
// asks the kernel how much each connection has brought since its last whole message. Internal to
// the Transport.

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
  // The other end's address, in numbers.
  std::string peer;
  // A client's stream, which has the connection to itself. 0 on a server.
  StreamId client = 0;

  bool operator<(const TcpLink& other) const {
    return std::tie(peer, client) < std::tie(other.peer, other.client);
  }
};

class IntakeWatch {
 public:
  // The port on which the server's links were accepted.
  void SetServerPort(int port) { server_port_ = port; }

  // `messages` counts those that have come over each link. Between two calls the Transport must
  // have taken all that gRPC had ready at the first. Returns the links that are in the middle of a
  // message which is too large.
  std::set<TcpLink> Offenders(const std::map<TcpLink, uint64_t>& messages);

 private:
  struct Connection {
    uint64_t messages = 0;
    // gRPC's, once it has been looked for, and -1 unless exactly one fitted.
    std::optional<int> socket;
    // What gRPC had read when the connection was first seen with this many messages.
    std::optional<uint64_t> mark;
    bool suspect = false;
  };

  void FindSockets();

  int server_port_ = 0;
  std::map<TcpLink, Connection> connections_;
};

}  // namespace gradwire
