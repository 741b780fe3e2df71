#include "common/rpc/intake.h"

#include <linux/tcp.h>
#include <netinet/in.h>
#include <sys/ioctl.h>
#include <sys/socket.h>

#include <filesystem>

#include "absl/strings/numbers.h"
#include "common/rpc/endpoint.h"
#include "common/rpc/frame.h"

namespace gradwire {
namespace {

// With room for the framing of HTTP/2 and TLS.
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
  for (auto& [peer, connection] : connections_) connection.socket = connection.socket.value_or(-1);
  std::error_code error;
  for (std::filesystem::directory_iterator entry("/proc/self/fd", error), end;
       !error && entry != end; entry.increment(error)) {
    int socket = -1;
    if (!absl::SimpleAtoi(entry->path().filename().string(), &socket) ||
        LocalEnd(socket).port != port_) {
      continue;
    }
    const auto found = connections_.find(RemoteEnd(socket).ToString());
    if (found != connections_.end()) found->second.socket = socket;
  }
}

std::set<std::string> IntakeWatch::Offenders(const std::map<std::string, uint64_t>& messages) {
  std::erase_if(connections_, [&](const auto& entry) { return !messages.contains(entry.first); });
  for (const auto& [peer, count] : messages) connections_.try_emplace(peer);
  std::set<std::string> offenders;
  for (auto& [peer, connection] : connections_) {
    if (const uint64_t count = messages.at(peer); count != connection.messages) {
      connection = {count, connection.socket};
      continue;
    }
    if (!connection.socket) FindSockets();
    const std::optional<uint64_t> read = BytesRead(connection.socket.value_or(-1));
    if (!read) continue;
    if (!connection.mark) connection.mark = read;
    // The first time, a whole message may be ready that the server has not taken yet.
    if (*read > connection.mark.value_or(0) + kMaxIntake && std::exchange(connection.suspect, true))
      offenders.insert(peer);
  }
  return offenders;
}

}  // namespace gradwire
