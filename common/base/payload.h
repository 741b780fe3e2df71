#pragma once

#include <memory>
#include <string>
#include <vector>

#include "absl/container/inlined_vector.h"
#include "absl/strings/string_view.h"
#include "absl/types/span.h"

namespace gradwire {

// Read-only bytes that lie in several places. Copying a Payload copies no bytes.
class Payload {
 public:
  struct Chunk {
    absl::string_view bytes;
    // Keeps `bytes` alive. If it is null, whoever appended the chunk does.
    std::shared_ptr<const void> owner;
  };

  void Append(Chunk chunk);
  void AppendCopy(absl::string_view bytes);
  // With bytes of its own.
  Payload Copy() const;

  size_t size() const { return size_; }
  absl::Span<const Chunk> chunks() const { return chunks_; }

 private:
  absl::InlinedVector<Chunk, 1> chunks_;
  size_t size_ = 0;
};

// Consumes a Payload from the front. No call may ask for more than `remaining()`.
class PayloadReader {
 public:
  explicit PayloadReader(const Payload& payload) : payload_(payload), remaining_(payload.size()) {}

  size_t remaining() const { return remaining_; }
  // Bytes that lie at their destination already are left alone.
  void CopyTo(void* destination, size_t size);
  // Returns the next bytes where they lie if they are in one piece that has this alignment, and
  // otherwise copies them to `spare`.
  const void* View(size_t size, size_t alignment, void* spare);
  void Skip(size_t size);
  // Shares the bytes.
  Payload Take(size_t size);

 private:
  template <typename Visit>
  void Consume(size_t size, Visit visit);

  const Payload& payload_;
  size_t remaining_;
  size_t chunk_ = 0;
  size_t offset_ = 0;
};

}  // namespace gradwire
