#include "common/transport/unix_sockets.h"

#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <cerrno>
#include <cstring>

namespace gradwire {
namespace {

// Returns a new socket on which `call`, which is bind or connect, has succeeded.
template <typename Call>
Descriptor SocketAtName(Call call, const std::string& name) {
  Descriptor made(socket(AF_UNIX, SOCK_SEQPACKET | SOCK_NONBLOCK | SOCK_CLOEXEC, 0));
  sockaddr_un address{AF_UNIX};
  const size_t size = name.copy(address.sun_path + 1, sizeof address.sun_path - 1);
  return call(made.get(), reinterpret_cast<const sockaddr*>(&address),
              offsetof(sockaddr_un, sun_path) + 1 + size) == 0
             ? std::move(made)
             : Descriptor();
}

Descriptor IfSameUser(Descriptor socket) {
  ucred peer{};
  socklen_t size = sizeof peer;
  return getsockopt(socket.get(), SOL_SOCKET, SO_PEERCRED, &peer, &size) == 0 &&
                 peer.uid == geteuid()
             ? std::move(socket)
             : Descriptor();
}

// A message header with room for a packet's text and one descriptor.
struct PacketBuffer {
  char text[32] = {};
  alignas(cmsghdr) char control[CMSG_SPACE(sizeof(int))] = {};
  iovec piece{text, sizeof text};
  // Padding would leave room for a second descriptor.
  msghdr header{.msg_iov = &piece,
                .msg_iovlen = 1,
                .msg_control = control,
                .msg_controllen = CMSG_LEN(sizeof(int))};
};

}  // namespace

Descriptor ListenAtName(const std::string& name) {
  Descriptor listener = SocketAtName(bind, name);
  return listen(listener.get(), 4) == 0 ? std::move(listener) : Descriptor();
}

Descriptor ConnectToName(const std::string& name) {
  return IfSameUser(SocketAtName(connect, name));
}

std::optional<Descriptor> AcceptCaller(const Descriptor& listener) {
  Descriptor socket(accept4(listener.get(), nullptr, nullptr, SOCK_NONBLOCK | SOCK_CLOEXEC));
  if (!socket.valid()) return std::nullopt;
  return IfSameUser(std::move(socket));
}

bool SendPacket(int socket, absl::string_view text, const Descriptor* file) {
  PacketBuffer buffer;
  buffer.piece.iov_len = text.copy(buffer.text, sizeof buffer.text);
  if (file == nullptr) {
    buffer.header.msg_controllen = 0;
  } else {
    const int number = file->get();
    cmsghdr* rights = CMSG_FIRSTHDR(&buffer.header);
    *rights = {CMSG_LEN(sizeof number), SOL_SOCKET, SCM_RIGHTS};
    std::memcpy(CMSG_DATA(rights), &number, sizeof number);
  }
  return sendmsg(socket, &buffer.header, MSG_DONTWAIT | MSG_NOSIGNAL) > 0;
}

std::optional<Packet> ReceivePacket(int socket) {
  PacketBuffer buffer;
  const ssize_t count = recvmsg(socket, &buffer.header, MSG_DONTWAIT | MSG_CMSG_CLOEXEC);
  if (count < 0) return errno == EAGAIN ? std::nullopt : std::optional(Packet());
  Packet packet{std::string(buffer.text, count)};
  const cmsghdr* rights = CMSG_FIRSTHDR(&buffer.header);
  if (rights != nullptr && rights->cmsg_type == SCM_RIGHTS &&
      rights->cmsg_len == CMSG_LEN(sizeof(int))) {
    int number = -1;
    std::memcpy(&number, CMSG_DATA(rights), sizeof number);
    packet.file = Descriptor(number);
  }
  return packet;
}

}  // namespace gradwire
