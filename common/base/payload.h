#pragma once

#include <memory>
#include <string>
#include <vector>

#include "absl/strings/string_view.h"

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
  const std::vector<Chunk>& chunks() const { return chunks_; }

 private:
  std::vector<Chunk> chunks_;
  size_t size_ = 0;
};

// Consumes a Payload from the front. No call may ask for more than `remaining()`.
class PayloadReader {
 public:
  explicit PayloadReader(const Payload& payload) : payload_(payload), remaining_(payload.size()) {}

  size_t remaining() const { return remaining_; }
  void CopyTo(void* destination, size_t size);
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
