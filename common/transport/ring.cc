#include "common/transport/ring.h"

#include <algorithm>
#include <cstring>

namespace gradwire {
namespace {

// Past this offset, the writer looks whether it can begin again at the ring's start.
constexpr size_t kRewindOffset = 64 << 10;

absl::Status Scribbled() { return Invalid("malformed message: the shared memory is damaged"); }

bool TakeFlag(std::atomic<uint32_t>& flag) { return flag != 0 && flag.exchange(0) != 0; }

}  // namespace

absl::StatusOr<size_t> RingWriter::Write(absl::string_view bytes) {
  // Looking at the reader's count costs a cache miss, which most small messages are spared.
  if (written_ - origin_ + bytes.size() > kRewindOffset) {
    read_ = ring_.read;
    if (written_ - read_ > Ring::kBytes) return Scribbled();
    if (read_ == written_) ring_.origin = origin_ = written_;
  }
  const size_t count = std::min(bytes.size(), Ring::kBytes - (written_ - read_));
  const size_t offset = (written_ - origin_) % Ring::kBytes;
  const size_t before_end = std::min(count, Ring::kBytes - offset);
  std::memcpy(ring_.bytes + offset, bytes.data(), before_end);
  std::memcpy(ring_.bytes, bytes.data() + before_end, count - before_end);
  written_ += count;
  return count;
}

bool RingWriter::Publish() {
  ring_.written = written_;
  return TakeFlag(ring_.reader_sleeps);
}

absl::StatusOr<absl::string_view> RingReader::Read(size_t limit) {
  // The origin cannot move while these bytes are unread, so it must be loaded second.
  const uint64_t unread = ring_.written - read_;
  if (unread > Ring::kBytes) return Scribbled();
  const size_t offset = (read_ - ring_.origin) % Ring::kBytes;
  const size_t count = std::min({limit, unread, Ring::kBytes - offset});
  read_ += count;
  return absl::string_view(ring_.bytes + offset, count);
}

bool RingReader::Publish() {
  ring_.read = read_;
  return TakeFlag(ring_.writer_sleeps);
}

}  // namespace gradwire
