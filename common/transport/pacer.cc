#include "common/transport/pacer.h"

#include <algorithm>

namespace gradwire {
namespace {

// A stream may be this far ahead of the slowest. The kernel's buffers give a long link more.
constexpr size_t kLeadBytes = 512 << 10;

}  // namespace

void Pacer::Received(StreamId stream, const Frame& frame) {
  Progress& progress = streams_[stream];
  progress.bytes += frame.size();
  progress.in_burst = frame.followed;
  progress.excused = false;
}

std::vector<Pacer::Change> Pacer::Review(double now) {
  std::optional<size_t> slowest;
  for (const auto& [stream, progress] : streams_) {
    if (progress.in_burst) slowest = std::min(progress.bytes, slowest.value_or(SIZE_MAX));
  }
  std::vector<Change> changes;
  for (auto& [stream, progress] : streams_) {
    if (!slowest) progress.bytes = 0;
    progress.excused |= now - progress.paused_since.value_or(now) > longest_pause_;
    const bool paused =
        slowest && progress.in_burst && !progress.excused && progress.bytes > *slowest + kLeadBytes;
    if (paused == progress.paused_since.has_value()) continue;
    progress.paused_since = paused ? std::optional(now) : std::nullopt;
    changes.push_back({stream, paused});
  }
  return changes;
}

}  // namespace gradwire
