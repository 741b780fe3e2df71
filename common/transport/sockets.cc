#include "common/transport/sockets.h"

#include <arpa/inet.h>
#include <netdb.h>
#include <netinet/tcp.h>

#include <cerrno>
#include <climits>
#include <cstring>
#include <set>

#include "common/transport/resources.h"

namespace gradwire {
namespace {

void SetOption(const Descriptor& socket, int level, int name, int value) {
  setsockopt(socket.get(), level, name, &value, sizeof value);
}

// If the result is not valid, errno says why.
Descriptor Listen(SocketAddress address, int port) {
  // Both families keep the port at the same offset.
  reinterpret_cast<sockaddr_in*>(&address.storage)->sin_port = htons(port);
  Descriptor socket = NewTcpSocket(address);
  if (!socket.valid()) return {};
  SetOption(socket, SOL_SOCKET, SO_REUSEADDR, 1);
  if (address.storage.ss_family == AF_INET6) SetOption(socket, IPPROTO_IPV6, IPV6_V6ONLY, 0);
  if (bind(socket.get(), address.get(), address.size) != 0 || listen(socket.get(), INT_MAX) != 0)
    return {};
  return socket;
}

}  // namespace

bool IsNumeric(const std::string& host) {
  in6_addr ignored{};
  return inet_pton(AF_INET, host.c_str(), &ignored) == 1 ||
         inet_pton(AF_INET6, host.c_str(), &ignored) == 1;
}

absl::StatusOr<std::vector<SocketAddress>> Resolve(const Endpoint& endpoint) {
  const addrinfo hints{.ai_socktype = SOCK_STREAM};
  addrinfo* found = nullptr;
  if (const int error =
          getaddrinfo(endpoint.host.c_str(), absl::StrCat(endpoint.port).c_str(), &hints, &found)) {
    return Invalid(error == EAI_SYSTEM ? DescribeError(errno) : gai_strerror(error));
  }
  std::vector<SocketAddress> addresses;
  // /etc/hosts may list an address twice.
  std::set<absl::string_view> seen;
  for (const addrinfo* entry = found; entry != nullptr; entry = entry->ai_next) {
    if (!seen.emplace(reinterpret_cast<const char*>(entry->ai_addr), entry->ai_addrlen).second)
      continue;
    SocketAddress& address = addresses.emplace_back(SocketAddress{.size = entry->ai_addrlen});
    std::memcpy(&address.storage, entry->ai_addr, entry->ai_addrlen);
  }
  freeaddrinfo(found);
  return addresses;
}

Descriptor NewTcpSocket(const SocketAddress& address) {
  Descriptor made(socket(address.storage.ss_family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0));
  // The sockets that a listener accepts inherit this.
  if (made.valid()) SetOption(made, IPPROTO_TCP, TCP_NODELAY, 1);
  return made;
}

absl::StatusOr<std::vector<Descriptor>> ListenOn(const Endpoint& endpoint) {
  const std::string context = "cannot listen on " + endpoint.ToString();
  const bool everywhere = endpoint.host == "0.0.0.0" || endpoint.host == "::";
  std::vector<Descriptor> sockets;
  int port = endpoint.port, error = 0;
  for (const std::string& host :
       everywhere ? std::vector<std::string>{"::", "0.0.0.0"} : std::vector{endpoint.host}) {
    const absl::StatusOr<std::vector<SocketAddress>> addresses = Resolve({host, port});
    GW_RETURN_IF_ERROR(Annotate(addresses.status(), context));
    for (const SocketAddress& address : *addresses) {
      if (Descriptor socket = Listen(address, port); socket.valid()) {
        port = LocalEnd(socket.get()).port;
        sockets.push_back(std::move(socket));
      } else if (error = errno; error != EAFNOSUPPORT && error != EADDRNOTAVAIL) {
        return Refused(context, ": ", DescribeError(error));
      }
    }
    if (!sockets.empty()) return sockets;
  }
  return Refused(context, ": ", DescribeError(error));
}

bool SendShort(int socket, absl::string_view message) {
  return send(socket, message.data(), message.size(), MSG_NOSIGNAL) ==
         static_cast<ssize_t>(message.size());
}

bool ReceiveUpTo(int socket, size_t size, std::string& message) {
  std::string part(size - message.size(), 0);
  const ssize_t count = recv(socket, part.data(), part.size(), 0);
  if (count > 0) message.append(part, 0, count);
  return count > 0 || (count < 0 && (errno == EAGAIN || errno == EINTR));
}

}  // namespace gradwire
