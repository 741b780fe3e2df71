#pragma once

#include <memory>

#include "common/tensor/host_memory.h"

namespace gradwire {

// Buffers of a few sizes that are taken and given back again and again. They are cut from huge
// pages, and the one given back last is taken first, while it is still in the cache. Thread-safe.
// A copy is the same pool.
class BufferPool {
 public:
  // A shareable pool's buffers come from AllocateShareable.
  enum Kind { kPrivate, kShareable };

  explicit BufferPool(Kind kind = kPrivate);

  // `count` floats with any contents. They return to the pool with their last reference, which may
  // outlive it.
  absl::StatusOr<Floats> Take(size_t count);

 private:
  struct State;
  std::shared_ptr<State> state_;
};

}  // namespace gradwire
