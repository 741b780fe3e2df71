#pragma once

#include "common/base/raw_vector.h"
#include "trainer/client/local_model.h"

namespace gradwire {

// How far a trainer's own dense weights have drifted from the shared ones, in mode geo.
//
// Each block has a base, from which the trainer's unsent steps count. That is the shared weights,
// except between Take and Merge, when it is the trainer's weights as they were sent.
class TensorDrift {
 public:
  // `model` must outlive it, and has been loaded.
  explicit TensorDrift(Partition& model);

  // Where the pservers' weights of a tensor are to land. It is null for a frozen tensor.
  float* shared(uint32_t tensor) { return tensors_[tensor].shared.data(); }
  // These two copy all weights, before the first step.
  absl::Status ShareOwnWeights();
  absl::Status AdoptSharedWeights();

  // Returns those of the blocks that have drifted, and leaves what is to be pushed for them in
  // `difference`. That is the base less the trainer's weights, or an assigned tensor's own values.
  absl::StatusOr<std::vector<uint32_t>> Take(absl::Span<const uint32_t> blocks);
  const float* difference(uint32_t tensor) const { return tensors_[tensor].difference.data(); }
  // Moves the trainer's weights to the shared ones, and keeps on top what it has learnt since Take.
  // An assigned tensor that has changed since then stays the trainer's own.
  absl::Status Merge();

  // The pages of the bases that differ from the shared weights. They borrow this one's memory.
  std::vector<Page> Bases() const;
  // Takes a page of weights, within one block, as their base.
  absl::Status SetBase(const v1::TensorPage& page, const Payload& payload);

 private:
  struct Tensor {
    RawVector<float> shared;
    RawVector<float> base;
    RawVector<float> difference;
  };

  bool IsAssigned(const v1::Block& block) const;
  absl::Status ReadOwn(const v1::Block& block, float* values);
  absl::Status WriteOwn(const v1::Block& block, const float* values);

  Partition& model_;
  const Blocks& blocks_ = model_.program().blocks();
  std::vector<Tensor> tensors_;
};

}  // namespace gradwire
