#include "common/base/payload.h"

#include <cstring>

#include "common/base/status.h"

namespace gradwire {

void Payload::Append(Chunk chunk) {
  if (chunk.bytes.empty()) return;
  size_ += chunk.bytes.size();
  chunks_.push_back(std::move(chunk));
}

Payload Payload::Copy() const {
  Payload copy;
  for (const Chunk& chunk : chunks_) copy.AppendCopy(chunk.bytes);
  return copy;
}

void Payload::AppendCopy(absl::string_view bytes) {
  auto copy = std::make_shared_for_overwrite<char[]>(bytes.size());
  bytes.copy(copy.get(), bytes.size());
  Append({{copy.get(), bytes.size()}, std::move(copy)});
}

template <typename Visit>
void PayloadReader::Consume(size_t size, Visit visit) {
  GW_CHECK(size <= remaining_);
  remaining_ -= size;
  while (size > 0) {
    const Payload::Chunk& chunk = payload_.chunks()[chunk_];
    const absl::string_view part = chunk.bytes.substr(offset_, size);
    visit(part, chunk.owner);
    size -= part.size();
    offset_ += part.size();
    if (offset_ == chunk.bytes.size()) {
      ++chunk_;
      offset_ = 0;
    }
  }
}

void PayloadReader::CopyTo(void* destination, size_t size) {
  char* next = static_cast<char*>(destination);
  Consume(size, [&](absl::string_view part, const auto&) {
    if (next != part.data()) std::memcpy(next, part.data(), part.size());
    next += part.size();
  });
}

const void* PayloadReader::View(size_t size, size_t alignment, void* spare) {
  const absl::string_view rest = size > 0 ? payload_.chunks()[chunk_].bytes.substr(offset_) : "";
  if (rest.size() < size || reinterpret_cast<uintptr_t>(rest.data()) % alignment != 0) {
    CopyTo(spare, size);
    return spare;
  }
  Skip(size);
  return rest.data();
}

void PayloadReader::Skip(size_t size) {
  Consume(size, [](absl::string_view, const auto&) {});
}

Payload PayloadReader::Take(size_t size) {
  Payload taken;
  Consume(size, [&](absl::string_view part, const auto& owner) { taken.Append({part, owner}); });
  return taken;
}

}  // namespace gradwire
