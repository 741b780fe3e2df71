// Programs from and to ONNX files. docs/own-models.md lists the operators.

#pragma once

#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "proto/program.pb.h"

namespace gradwire {

// A file that has been optimized for inference may be unfit for training only.
enum class Use { kTraining, kInference };

// A tensor of which the file does not say whether, or how, it is trained.
struct Doubt {
  std::string tensor;
  // Completes "the file does not say whether these".
  std::string question;
  // Its role if the user says that it is trained.
  v1::Parameter::Role role = v1::Parameter::TRAINED;
  // It stays fixed unless the user says otherwise. Without this, the user has to decide.
  bool likely_fixed = false;
};

// How to get a file that leaves no doubt.
inline constexpr char kExportAdvice[] = "export the module with gradwire.torch.export_onnx";

struct ImportedModel {
  // It has the file's weights as its initial values.
  v1::Program program;
  // These matter only for training.
  std::vector<Doubt> doubts;
};

// An error lists every node that cannot be trained. `notes` gets what its user should know about a
// file that can.
absl::StatusOr<ImportedModel> ImportOnnx(const std::string& path, std::vector<std::string>& notes,
                                         Use use = Use::kTraining);

// The paths of the files that hold a model's external data, or none if it cannot be read.
std::vector<std::string> ExternalFilesOf(const std::string& path);

// Writes a valid program for inference, atomically, with one array of `weights` for each parameter.
// Weights of more than `max_inline_bytes` go to PATH.data.
absl::Status ExportOnnx(const v1::Program& program,
                        absl::Span<const absl::Span<const float>> weights, const std::string& path,
                        size_t max_inline_bytes = 1'900'000'000);

}  // namespace gradwire
