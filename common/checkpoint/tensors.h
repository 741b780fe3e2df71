#pragma once

#include "common/checkpoint/folder.h"

namespace gradwire {

// The weights of a checkpoint's tensors, without their optimizer's state.
class CheckpointTensors {
 public:
  struct ElementType {
    // As in TensorSpec.dtype, and as safetensors names it.
    const char* torch;
    const char* saved;
    size_t bytes;
  };

  // Reads the checkpoint's frozen tensors, and makes room for the others.
  static absl::StatusOr<CheckpointTensors> Begin(const CheckpointFolder& folder,
                                                 const v1::Manifest& manifest);
  // Takes a page of the checkpoint's shards if it has weights of a tensor.
  absl::Status Add(const Page& page);

  // Each tensor as the job stored it.
  std::vector<std::vector<float>>& values() { return values_; }
  const std::vector<std::vector<float>>& values() const { return values_; }
  const ElementType& type(size_t tensor) const { return *types_[tensor]; }
  // A tensor's elements in row-major order.
  absl::StatusOr<std::string> RowMajor(size_t tensor) const;

 private:
  std::vector<v1::TensorSpec> specs_;
  std::vector<const ElementType*> types_;
  std::vector<std::vector<float>> values_;
};

// DATA_LOSS unless the manifest's program has just its tensors, as float32, and its tables.
absl::Status CheckProgramFits(const v1::Manifest& manifest);

}  // namespace gradwire
