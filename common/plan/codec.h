// How a block's elements travel in Push and Values, as v1::Compression says.

#pragma once

#include "absl/types/span.h"
#include "common/base/payload.h"
#include "common/base/status.h"
#include "proto/plan.pb.h"

namespace gradwire {

// As --compression.
absl::StatusOr<v1::Compression> ParseCompression(const std::string& text);

// For a block of any of the program's tensors, on whichever pserver.
class BlockCodec {
 public:
  BlockCodec(const v1::PserverProgram& program, const v1::Block& block);

  bool is_exact() const { return compression_ == v1::COMPRESSION_NONE; }
  size_t bytes() const;
  // An exact one is `values` themselves, and any other has memory of its own.
  Payload::Chunk Encode(const float* values, std::shared_ptr<const void> owner = nullptr) const;
  // It consumes `bytes()`.
  void Decode(PayloadReader& reader, float* values) const;

 private:
  const v1::Compression compression_;
  const size_t size_;
};

// A commit with this Frame::turn overtakes the pushes that are queued.
inline constexpr uint32_t kFirstTurn = 1;

// The Frame::turn of a message that has had `turn` so far, or 0, once it also carries this block.
uint32_t TurnWith(uint32_t turn, const v1::PserverProgram& program, const v1::Block& block);

}  // namespace gradwire
