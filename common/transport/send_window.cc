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

}  // namespace

std::optional<int> WindowFor(const PathFacts& path) {
  // The window covers two round trips and this much time, so it grows for as long as it is the
  // limit.
  constexpr double kSlackSeconds = 5e-3;
  // A window of few segments would wait for delayed acknowledgements, and so seem slow for good.
  // One segment on loopback has 64 KiB.
  constexpr double kMinSegments = 8;
  // By default a process cannot ask for a larger buffer than the second of these.
  constexpr double kMinBytes = 64 << 10, kMaxBytes = 400 << 10;
  const double window =
      std::max({kMinBytes, kMinSegments * path.segment_bytes,
                path.bytes_per_second * (2 * path.round_trip_seconds + kSlackSeconds)});
  return window <= kMaxBytes ? std::optional<int>(window) : std::nullopt;
}

void SendWindow::Review(int socket) {
  tcp_info info{};
  socklen_t size = sizeof info;
  if (getsockopt(socket, IPPROTO_TCP, TCP_INFO, &info, &size) != 0) return;
  // The time in which the receiver held the connection back says nothing of the link.
  const uint64_t busy = info.tcpi_busy_time - info.tcpi_rwnd_limited;
  const uint64_t bytes = info.tcpi_bytes_acked - acknowledged_bytes_;
  if (busy < busy_microseconds_ + kSampleMicroseconds || bytes < kSampleBytes) return;
  const double seconds = 1e-6 * (busy - std::exchange(busy_microseconds_, busy));
  acknowledged_bytes_ = info.tcpi_bytes_acked;

  const std::optional<int> window =
      WindowFor({bytes / seconds, 1e-6 * info.tcpi_min_rtt, static_cast<double>(info.tcpi_pmtu)});
  if (!window && !is_limited_) return;
  const int unlocked = 0;
  if (setsockopt(socket, SOL_SOCKET, SO_BUF_LOCK, &unlocked, sizeof unlocked) != 0) return;
  is_limited_ = window.has_value();
  // The kernel doubles the number that it is given.
  const int half = window.value_or(0) / 2;
  if (is_limited_) setsockopt(socket, SOL_SOCKET, SO_SNDBUF, &half, sizeof half);
}

}  // namespace gradwire
