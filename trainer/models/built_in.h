#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "absl/types/span.h"
#include "common/tensor/shape.h"
#include "proto/program.pb.h"

namespace gradwire {

// What built-in models take from the flags and the data. An empty answer leaves the model's
// default.
struct ModelSizes {
  std::optional<int64_t> classes;
  int64_t vocabulary_size = 10'000;
  std::function<absl::StatusOr<Shape>()> image = [] { return Shape(); };
  std::function<absl::StatusOr<std::vector<std::string>>()> vocabulary = [] {
    return std::vector<std::string>();
  };
  std::optional<int64_t> embedding_size;
  // A program with nothing but the data's fields as its inputs, and their format.
  std::function<absl::StatusOr<v1::Program>()> fields = [] { return v1::Program(); };
};

struct BuiltInModel {
  const char* name;
  absl::StatusOr<v1::Program> (*build)(const ModelSizes&);
};

absl::Span<const BuiltInModel> BuiltInModels();

}  // namespace gradwire
