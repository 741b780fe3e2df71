#pragma once

#include <vector>

#include "common/base/raw_vector.h"
#include "common/plan/codec.h"
#include "common/plan/page.h"
#include "proto/internal/step.pb.h"

namespace gradwire {

// A trainer's side of a compression that carries errors, as v1::Compression describes it. It
// outlives the sessions. Only blocks whose BlockCodec carries errors may be passed to it.
//
// The session's thread calls the first three. The others are for the time between two steps.
class ErrorFeedback {
 public:
  // `plan` must outlive it.
  explicit ErrorFeedback(const v1::Plan& plan);

  // Encodes the sum of a block's gradient and its carried error. The gradient must stay until
  // EndStep, and a later call for the same block replaces this one.
  Payload::Chunk Encode(const v1::Block& block, const float* gradient);
  // Reads the block's weights, or with `is_change` their change, and writes the new weights.
  void Receive(const v1::Block& block, bool is_change, PayloadReader& reader, float* weights);
  // The pservers have applied the step of this commit, so its pushes' errors are carried from now
  // on.
  void EndStep(const wire::Commit& commit);

  // The pages of the carried errors, which borrow them.
  std::vector<Page> Pages() const;
  // Takes back such a page, which lies within one block.
  absl::Status Restore(const Page& page);

 private:
  struct Block {
    std::vector<float> error;
    // The pservers' weights. The program's own tensor will not do, since it may write there.
    std::vector<float> weights;
    // The last call of Encode.
    const float* gradient = nullptr;
    Payload::Chunk encoded;
  };

  BlockCodec CodecOf(const v1::Block& block) const { return {plan_.pservers(0), block}; }

  const v1::Plan& plan_;
  // By id. One that carries no errors is empty.
  std::vector<Block> blocks_;
  RawVector<float> scratch_;
};

}  // namespace gradwire
