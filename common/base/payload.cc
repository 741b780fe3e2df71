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
  auto copy = std::make_shared<const std::string>(bytes);
  Append({*copy, copy});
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
    std::memcpy(next, part.data(), part.size());
    next += part.size();
  });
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
