#pragma once

#include <cstdint>
#include <optional>

namespace gradwire {

struct PathFacts {
  double bytes_per_second;
  double round_trip_seconds;
  double segment_bytes;
};

// Returns how many bytes a connection should have in flight, or nothing to leave that to the
// kernel.
std::optional<int> WindowFor(const PathFacts& path);

// Limits how much a TCP connection on a slow link has in flight, by the size of its send buffer.
//
// Left alone, many connections overflow the queue of the link that they share. Some then lose
// packets and fall behind, and a step ends only with the slowest. With a small and equal amount in
// flight for each, nothing is lost and they advance together. A fast connection needs a buffer that
// the kernel sizes, and gets it. This is internal to the Transport.
class SendWindow {
 public:
  // Call it many times a second. It does nothing before Linux 5.14, which could not undo a limit.
  void Review(int socket);

 private:
  // These are the kernel's counts for the connection at the last decision.
  uint64_t acknowledged_bytes_ = 0;
  uint64_t busy_microseconds_ = 0;
  bool is_limited_ = false;
};

}  // namespace gradwire
