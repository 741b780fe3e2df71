#pragma once

#include <atomic>

#include "common/base/status.h"

namespace gradwire {

// A queue of bytes in memory that one process writes and another reads. It begins as zeros.
//
// Either process may scribble on all of it. So each keeps its own count in private memory too, and
// checks the other's before it computes an address from it.
struct Ring {
  // A larger ring would leave the cache, and a smaller one would need more wake-ups.
  static constexpr size_t kBytes = 1 << 20;

  // These count the bytes that have ever been written and read. Byte n lies at
  // (n - origin) % kBytes. The writer moves the origin when the ring is empty, so that a ring with
  // little traffic touches little memory.
  alignas(128) std::atomic<uint64_t> written;
  std::atomic<uint64_t> origin;
  alignas(128) std::atomic<uint64_t> read;
  // A process sets its flag before it sleeps. The other clears it, and wakes the process.
  alignas(128) std::atomic<uint32_t> reader_sleeps;
  std::atomic<uint32_t> writer_sleeps;
  alignas(128) char bytes[kBytes];
};

class RingWriter {
 public:
  explicit RingWriter(Ring& ring) : ring_(ring) {}

  bool has_room() const { return written_ - read_ < Ring::kBytes || read_ != ring_.read; }
  // Copies as many of the bytes as fit, and returns their number. The reader sees them from the
  // next Publish on.
  absl::StatusOr<size_t> Write(absl::string_view bytes);
  // Returns whether the reader sleeps, and must be woken.
  bool Publish();
  void PrepareToSleep() { ring_.writer_sleeps = 1; }

 private:
  Ring& ring_;
  uint64_t written_ = 0;
  uint64_t origin_ = 0;
  // The reader had read this much when the writer last looked.
  uint64_t read_ = 0;
};

class RingReader {
 public:
  explicit RingReader(Ring& ring) : ring_(ring) {}

  bool has_bytes() const { return ring_.written != read_; }
  // Returns the next run of unread bytes, up to `limit` of them, and counts them as read. They stay
  // as they are until the next Publish, unless the writer scribbles.
  absl::StatusOr<absl::string_view> Read(size_t limit);
  // Gives the room back. Returns whether the writer sleeps, and must be woken.
  bool Publish();
  void PrepareToSleep() { ring_.reader_sleeps = 1; }

 private:
  Ring& ring_;
  uint64_t read_ = 0;
};

}  // namespace gradwire
