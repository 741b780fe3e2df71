// How a block's elements travel in Push and Values, as v1::Compression says.

#pragma once

#include "absl/types/span.h"
#include "common/base/payload.h"
#include "common/base/status.h"
#include "common/plan/transpiler.h"

namespace gradwire {

// As --compression.
absl::StatusOr<Compression> ParseCompression(absl::string_view text);

// Whether both ends of a job add what its compression leaves out to their next message.
bool CarriesErrors(const v1::PserverProgram& program);

// For a block of any of the program's tensors, on whichever pserver.
class BlockCodec {
 public:
  // For the block's gradients, and for the changes of its weights.
  BlockCodec(const v1::PserverProgram& program, const v1::Block& block);
  // For the weights themselves. A job that carries errors sends those rarely, and exactly.
  static BlockCodec ForWeights(const v1::PserverProgram& program, const v1::Block& block);

  bool is_exact() const { return kind_ == v1::COMPRESSION_NONE; }
  bool carries_errors() const { return carries_errors_; }
  size_t bytes() const;
  // An exact one is `values` themselves, and any other has memory of its own. A value that is not
  // finite leaves one that is not finite in what is decoded.
  Payload::Chunk Encode(const float* values, std::shared_ptr<const void> owner = nullptr) const;
  // It consumes `bytes()`, whatever they are.
  void Decode(PayloadReader& reader, float* values) const;
  void Decode(const Payload::Chunk& encoded, float* values) const;

 private:
  v1::Compression kind_;
  bool carries_errors_;
  double kept_fraction_;
  size_t size_;
};

// A commit with this Frame::turn overtakes the pushes that are queued.
inline constexpr uint32_t kFirstTurn = 1;

// The Frame::turn of a message that has had `turn` so far, or 0, once it also carries this block.
uint32_t TurnWith(uint32_t turn, const v1::PserverProgram& program, const v1::Block& block);

}  // namespace gradwire
