// gRPC 1.51 takes in all of a message, of up to 4 GiB, before it looks at its size. So a server
// asks the kernel how much each connection has brought since its last whole message. Internal to
// the Transport.

#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <set>
#include <string>

namespace gradwire {

class IntakeWatch {
 public:
  explicit IntakeWatch(int port) : port_(port) {}

  // `messages` counts those that have come from each peer's address. Between two calls the server
  // must have taken all that gRPC had ready at the first. Returns the peers that are in the middle
  // of a message which is too large.
  std::set<std::string> Offenders(const std::map<std::string, uint64_t>& messages);

 private:
  struct Connection {
    uint64_t messages = 0;
    // gRPC's, once it has been looked for, and -1 if it was not found.
    std::optional<int> socket;
    // What gRPC had read when the connection was first seen with this many messages.
    std::optional<uint64_t> mark;
    bool suspect = false;
  };

  void FindSockets();

  const int port_;
  std::map<std::string, Connection> connections_;
};

}  // namespace gradwire
