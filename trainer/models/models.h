// The models that `--model` can name, and the files that `--save` writes.

#pragma once

#include <map>
#include <string>
#include <vector>

#include "common/tensor/safetensors.h"
#include "trainer/models/built_in.h"
#include "trainer/onnx/onnx.h"

namespace gradwire {

using Notes = std::vector<std::string>;

// These go by the name, and read no file.
absl::Status CheckModelFlag(const std::string& model);
bool IsBuiltIn(const std::string& model);
bool HoldsWeights(const std::string& path);

// A valid program. An error names the file, and the line or node. `notes` gets what a user should
// know about it.
absl::StatusOr<v1::Program> LoadModel(const std::string& model, const ModelSizes& sizes,
                                      Notes& notes, Use use = Use::kTraining);

// As safetensors or ONNX, with one array for each parameter. LoadModel reads either back.
absl::Status SaveModel(v1::Program program, absl::Span<const absl::Span<const float>> weights,
                       const std::string& path);

// The tensors of a file that HoldsWeights, from anywhere.
struct SavedWeights {
  std::map<std::string, Tensor> tensors;
  // If it is a model of running text.
  std::vector<std::string> vocabulary;
};
absl::StatusOr<SavedWeights> ReadWeights(const std::string& path);

}  // namespace gradwire
