// The models that `--model` can name, and the files that `--save` writes.

#pragma once

#include <map>
#include <string>
#include <vector>

#include "trainer/models/built_in.h"
#include "trainer/models/saved_tables.h"
#include "trainer/onnx/onnx.h"

namespace gradwire {

using Notes = std::vector<std::string>;

// These go by the name, and read no file.
absl::Status CheckModelFlag(const std::string& model);
bool IsBuiltIn(const std::string& model);
bool IsOnnx(const std::string& path);
bool HoldsWeights(const std::string& path);
// Whether it lists the files of sharded safetensors.
bool IsShardIndex(const std::string& path);

struct Model {
  v1::Program program;
  // What its tables start with, each in order. One that is not here starts empty.
  SavedTables tables;
  std::vector<Doubt> doubts;
};

// With a valid program. An error names the file, and the line or node. `notes` gets what a user
// should know about it.
absl::StatusOr<Model> LoadModel(const std::string& name, const ModelSizes& sizes, Notes& notes,
                                Use use = Use::kTraining);

// As safetensors or, if it has no tables, as ONNX, with one array for each parameter. LoadModel
// reads either back.
absl::Status SaveModel(const v1::Program& program,
                       absl::Span<const absl::Span<const float>> weights, const std::string& path,
                       const TableSource& tables = {});

// Whether that file's format can hold the program, so that a job can fail before it trains.
absl::Status CheckSavable(const v1::Program& program, const std::string& path);

// The tensors of a file that HoldsWeights or IsShardIndex, from anywhere.
struct SavedWeights {
  std::map<std::string, Tensor> tensors;
  SavedTables tables;
  // The model that the file holds beside them, if any, without its parameters.
  v1::Program program;
};
absl::StatusOr<SavedWeights> ReadWeights(const std::string& path);

}  // namespace gradwire
