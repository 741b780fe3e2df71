// float32 tensors, and tables of rows, in the safetensors format.

#pragma once

#include <map>
#include <string>

#include "absl/types/span.h"
#include "common/base/file.h"
#include "common/tensor/shape.h"

namespace gradwire {

struct TensorView {
  Shape shape;
  absl::Span<const float> values;
  // If it is of another type: that type's name in the format, and the bytes that replace `values`.
  const char* type = nullptr;
  absl::string_view bytes;
};

struct Tensor {
  Shape shape;
  std::vector<float> values;
};

using Metadata = std::map<std::string, std::string>;

// The uint64 tensor NAME.ids and the float32 tensor NAME.rows. They stay in their file.
struct SavedTable {
  int64_t width = 0;
  absl::Span<const uint64_t> ids;
  absl::Span<const float> values;
  std::shared_ptr<const void> owner;

  // With memory of its own.
  static SavedTable Of(int64_t width, std::vector<uint64_t> ids, std::vector<float> values);
};
using SavedTables = std::map<std::string, SavedTable>;

// One that is written piece by piece.
struct StreamedTable {
  uint64_t rows = 0;
  int64_t width = 0;
  std::function<absl::Status(const WriteBytes&)> write_ids;
  std::function<absl::Status(const WriteBytes&)> write_values;
};

// The safetensors library reads no longer header, so none is written.
inline constexpr size_t kMaxSafetensorsHeader = 100'000'000;

// Whether the format can hold what WriteSafetensors is to be given. It reads no tensor's values.
absl::Status CheckSafetensors(const std::map<std::string, TensorView>& tensors,
                              const Metadata& metadata);

// Atomic and durable. The bytes depend on nothing but the arguments.
absl::Status WriteSafetensors(const std::string& path,
                              const std::map<std::string, TensorView>& tensors,
                              const Metadata& metadata = {},
                              const std::map<std::string, StreamedTable>& tables = {});

struct Safetensors {
  std::map<std::string, Tensor> tensors;
  SavedTables tables;
  Metadata metadata;
};

// Floats of other widths are converted. Integer tensors, such as step counters, and tensors with no
// elements are left out.
absl::StatusOr<Safetensors> ReadSafetensors(const std::string& path);

// Reads the files that a `model.safetensors.index.json` lists, as one.
absl::StatusOr<Safetensors> ReadShardedSafetensors(const std::string& index);
// The paths of those files, or none if the index cannot be read.
std::vector<std::string> ShardsOf(const std::string& index);

}  // namespace gradwire
