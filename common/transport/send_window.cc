#include "common/transport/send_window.h"

#include <linux/tcp.h>
#include <netinet/in.h>
#include <sys/socket.h>

#include <algorithm>
#include <utility>

namespace gradwire {
namespace {

// A connection's speed is measured over this much time in which it had bytes in flight, and this
// many bytes. Small messages say nothing of it, since their acknowledgements are delayed.
constexpr uint64_t kSampleMicroseconds = 40'000, kSampleBytes = 256 << 10;
// The window is what the connection sends in two round trips and this much time, so it grows for
// as long as it is the limit.
constexpr double kSlackMicroseconds = 5'000;
// By default a process cannot ask for a larger buffer than the second of these.
constexpr double kMinWindowBytes = 64 << 10, kMaxWindowBytes = 400 << 10;

}  // namespace

void SendWindow::Review(int socket) {
  tcp_info info{};
  socklen_t size = sizeof info;
  if (getsockopt(socket, IPPROTO_TCP, TCP_INFO, &info, &size) != 0) return;
  // The time in which the receiver held the connection back says nothing of the link.
  const uint64_t busy = info.tcpi_busy_time - info.tcpi_rwnd_limited;
  const uint64_t bytes = info.tcpi_bytes_acked - acknowledged_bytes_;
  if (busy < busy_microseconds_ + kSampleMicroseconds || bytes < kSampleBytes) return;
  const double rate = static_cast<double>(bytes) / (busy - std::exchange(busy_microseconds_, busy));
  acknowledged_bytes_ = info.tcpi_bytes_acked;

  const double window = rate * (2.0 * info.tcpi_min_rtt + kSlackMicroseconds);
  if (window > kMaxWindowBytes && !is_limited_) return;
  const int unlocked = 0;
  if (setsockopt(socket, SOL_SOCKET, SO_BUF_LOCK, &unlocked, sizeof unlocked) != 0) return;
  is_limited_ = window <= kMaxWindowBytes;
  // The kernel doubles the number that it is given.
  const int half = std::clamp(window, kMinWindowBytes, kMaxWindowBytes) / 2;
  if (is_limited_) setsockopt(socket, SOL_SOCKET, SO_SNDBUF, &half, sizeof half);
}

}  // namespace gradwire
