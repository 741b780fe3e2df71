#include "common/transport/intake.h"

#include <linux/tcp.h>
#include <netinet/in.h>
#include <sys/ioctl.h>
#include <sys/socket.h>

#include <filesystem>
#include <vector>

#include "absl/strings/numbers.h"
#include "common/transport/endpoint.h"

namespace gradwire {
namespace {

// The limit leaves room for the framing of HTTP/2 and TLS.
constexpr uint64_t kMaxIntake = kMaxMessageBytes + kMaxMessageBytes / 16;

std::optional<uint64_t> BytesRead(int socket) {
  tcp_info info{};
  socklen_t size = sizeof info;
  int unread = 0;
  if (getsockopt(socket, IPPROTO_TCP, TCP_INFO, &info, &size) != 0 ||
      ioctl(socket, FIONREAD, &unread) != 0) {
    return std::nullopt;
  }
  return info.tcpi_bytes_received - std::min<uint64_t>(unread, info.tcpi_bytes_received);
}

}  // namespace

void IntakeWatch::FindSockets() {
  std::multimap<std::string, int> by_peer;
  std::error_code error;
  for (std::filesystem::directory_iterator entry("/proc/self/fd", error), end;
       !error && entry != end; entry.increment(error)) {
    if (int socket = -1; absl::SimpleAtoi(entry->path().filename().string(), &socket))
      by_peer.emplace(RemoteEnd(socket).ToString(), socket);
  }
  for (auto& [link, connection] : connections_) {
    if (connection.socket) continue;
    std::vector<int> fitting;
    for (auto [entry, end] = by_peer.equal_range(link.peer); entry != end; ++entry) {
      if (link.client != 0 || LocalEnd(entry->second).port == server_port_)
        fitting.push_back(entry->second);
    }
    // Two clients of one server in one process cannot be told apart.
    connection.socket = fitting.size() == 1 ? fitting[0] : -1;
  }
}

std::set<TcpLink> IntakeWatch::Offenders(const std::map<TcpLink, uint64_t>& messages) {
  std::erase_if(connections_, [&](const auto& entry) { return !messages.contains(entry.first); });
  for (const auto& [link, count] : messages) connections_.try_emplace(link);
  std::set<TcpLink> offenders;
  for (auto& [link, connection] : connections_) {
    if (const uint64_t count = messages.at(link); count != connection.messages) {
      // The socket that looked alike may have been an earlier attempt's, and be gone by now.
      connection = {count, connection.socket == -1 ? std::nullopt : connection.socket};
      continue;
    }
    if (!connection.socket) FindSockets();
    const std::optional<uint64_t> read = BytesRead(connection.socket.value_or(-1));
    if (!read) continue;
    if (!connection.mark) connection.mark = read;
    // The first time, a whole message may be ready that has not been taken yet.
    if (*read > connection.mark.value_or(0) + kMaxIntake && std::exchange(connection.suspect, true))
      offenders.insert(link);
  }
  return offenders;
}

int IntakeWatch::SocketOf(const TcpLink& link) const {
  const auto found = connections_.find(link);
  return found == connections_.end() ? -1 : found->second.socket.value_or(-1);
}

}  // namespace gradwire
