#include "common/transport/shared_buffers.h"

#include <bit>
#include <cstring>

#include "common/transport/pipe.h"

namespace gradwire {

std::optional<uint16_t> SharedBuffers::Fill(const Payload& payload) {
  const uint32_t free = ~memory_->in_use & ((1U << kCount) - 1);
  if (payload.size() > kBytes || free == 0) return std::nullopt;
  const int buffer = std::countr_zero((free & read_here_) != 0 ? free & read_here_ : free);
  const uint32_t bit = 1U << buffer;
  // The peer may have been quicker. Trying again would let it keep this process here for ever.
  if ((memory_->in_use.fetch_or(bit) & bit) != 0) return std::nullopt;
  read_here_ &= ~bit;
  char* to = memory_->buffers[buffer];
  for (const Payload::Chunk& chunk : payload.chunks()) {
    // After a peer has scribbled on `in_use`, the payload may lie in this very buffer.
    std::memmove(to, chunk.bytes.data(), chunk.bytes.size());
    to += chunk.bytes.size();
  }
  return buffer;
}

absl::StatusOr<Payload> SharedBuffers::Receive(uint16_t buffer, size_t bytes) {
  if (buffer >= kCount || bytes > kBytes) return MemoryNotShared();
  const uint32_t bit = 1U << buffer;
  read_here_ |= bit;
  const char* const data = memory_->buffers[buffer];
  const auto release = [memory = memory_, bit](const char*) { memory->in_use &= ~bit; };
  Payload payload;
  payload.Append({{data, bytes}, std::shared_ptr<const char>(data, release)});
  return payload;
}

}  // namespace gradwire
