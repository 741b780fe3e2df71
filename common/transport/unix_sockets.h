// The Unix sockets between two processes that share memory. None of them blocks. They are internal
// to the Transport.

#pragma once

#include <optional>
#include <string>

#include "common/base/file.h"

namespace gradwire {

// The names are abstract: they have no file, belong to one network namespace, and die with their
// process. These return a descriptor that is not valid on failure, or if the other end is another
// user's.
Descriptor ListenAtName(const std::string& name);
Descriptor ConnectToName(const std::string& name);
// Takes the next caller from the backlog, or returns nothing if there is none.
std::optional<Descriptor> AcceptCaller(const Descriptor& listener);

// One message on such a socket.
struct Packet {
  // It has up to 32 bytes, and none only if the peer has hung up.
  std::string text;
  // It is not valid if none was sent, or this process has no descriptor left.
  Descriptor file;
};

// Returns whether the socket has taken the packet.
bool SendPacket(int socket, absl::string_view text, const Descriptor* file = nullptr);
// Returns nothing if no packet is waiting.
std::optional<Packet> ReceivePacket(int socket);

}  // namespace gradwire
