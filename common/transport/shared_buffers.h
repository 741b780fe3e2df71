#pragma once

#include <atomic>
#include <memory>
#include <optional>

#include "common/base/payload.h"
#include "common/base/status.h"

namespace gradwire {

// One process's use of the buffers that it shares with another on its host. A sender copies a
// payload into a free buffer. The receiver reads it there, and frees the buffer by dropping the
// payload. That is one copy, where a Ring takes two. It is internal to the Transport.
//
// Both directions use the same buffers, and a process prefers one that it was the last to read.
// Between cores that share no cache, writing there takes half the time of writing where the peer
// has read.
class SharedBuffers {
 public:
  static constexpr size_t kCount = 16;
  static constexpr size_t kBytes = 512 << 10;

  // The shared state. It begins as zeros, and either process may scribble on it.
  struct Memory {
    // This has a bit for each buffer.
    alignas(128) std::atomic<uint32_t> in_use;
    alignas(4096) char buffers[kCount][kBytes];
  };

  explicit SharedBuffers(std::shared_ptr<Memory> memory) : memory_(std::move(memory)) {}

  // Copies the payload into a buffer, and returns that buffer's number. Returns nothing if the
  // payload is too large, or no buffer is free.
  std::optional<uint16_t> Fill(const Payload& payload);
  // Returns what the peer has put in a buffer, or an error if there are no such bytes. Any thread
  // may drop the payload, also after this object has gone.
  absl::StatusOr<Payload> Receive(uint16_t buffer, size_t bytes);

 private:
  const std::shared_ptr<Memory> memory_;
  // This has a bit for each buffer that this process has read since it last filled it.
  uint32_t read_here_ = 0;
};

}  // namespace gradwire
