#include "collective/scattered.h"

#include <algorithm>
#include <cstring>

#include "common/base/status.h"

namespace gradwire::collective {

void Scattered::Append(void* data, size_t size) {
  if (size == 0) return;
  starts_.push_back(static_cast<char*>(data));
  ends_.push_back(this->size() + size);
}

char* Scattered::data() const {
  GW_CHECK(starts_.size() <= 1);
  return starts_.empty() ? nullptr : starts_[0];
}

template <typename Visit>
void Scattered::ForEachPiece(size_t offset, size_t size, Visit visit) const {
  size_t piece = std::ranges::upper_bound(ends_, offset) - ends_.begin();
  for (; size > 0 && piece < ends_.size(); ++piece) {
    const size_t begin = piece == 0 ? 0 : ends_[piece - 1];
    const size_t count = std::min(size, ends_[piece] - offset);
    visit(starts_[piece] + (offset - begin), count);
    offset += count;
    size -= count;
  }
}

char* Scattered::RunAt(size_t offset, size_t size) const {
  char* run = nullptr;
  ForEachPiece(offset, size, [&](char* data, size_t count) { run = count == size ? data : run; });
  return run;
}

Scattered Scattered::Slice(size_t offset, size_t size) const {
  Scattered slice;
  ForEachPiece(offset, size, [&](char* data, size_t count) { slice.Append(data, count); });
  return slice;
}

std::vector<absl::Span<char>> Scattered::Pieces() const {
  std::vector<absl::Span<char>> pieces;
  ForEachPiece(0, size(), [&](char* data, size_t count) { pieces.emplace_back(data, count); });
  return pieces;
}

Payload Scattered::Lend(const std::shared_ptr<const void>& owner) const {
  Payload payload;
  ForEachPiece(0, size(), [&](const char* data, size_t count) {
    payload.Append({{data, count}, owner});
  });
  return payload;
}

void Scattered::Write(size_t offset, absl::string_view bytes) const {
  GW_CHECK(offset + bytes.size() <= size());
  ForEachPiece(offset, bytes.size(), [&](char* data, size_t count) {
    if (data != bytes.data()) std::memcpy(data, bytes.data(), count);
    bytes.remove_prefix(count);
  });
}

void Scattered::Write(size_t offset, const Payload& payload) const {
  for (const Payload::Chunk& chunk : payload.chunks()) {
    Write(offset, chunk.bytes);
    offset += chunk.bytes.size();
  }
}

}  // namespace gradwire::collective
