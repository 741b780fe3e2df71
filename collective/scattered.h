#pragma once

#include <vector>

#include "absl/types/span.h"
#include "common/base/payload.h"

namespace gradwire::collective {

// Writable memory that lies in several pieces, and is addressed as one run of bytes. It owns none
// of that memory.
class Scattered {
 public:
  Scattered() = default;
  Scattered(void* data, size_t size) { Append(data, size); }

  void Append(void* data, size_t size);

  size_t size() const { return ends_.empty() ? 0 : ends_.back(); }
  // The address of memory that has one piece, or null if it has none.
  char* data() const;
  // The address of these bytes, or null unless they lie in one piece.
  char* RunAt(size_t offset, size_t size) const;
  // The result stops where this memory does.
  Scattered Slice(size_t offset, size_t size) const;
  std::vector<absl::Span<char>> Pieces() const;
  // The payload borrows the memory, and holds on to `owner`.
  Payload Lend(const std::shared_ptr<const void>& owner = nullptr) const;

  // The bytes must fit.
  void Write(size_t offset, absl::string_view bytes) const;
  void Write(size_t offset, const Payload& payload) const;

 private:
  template <typename Visit>
  void ForEachPiece(size_t offset, size_t size, Visit visit) const;

  // By piece: its address, and the offset at which it ends.
  absl::InlinedVector<char*, 1> starts_;
  absl::InlinedVector<size_t, 1> ends_;
};

}  // namespace gradwire::collective
