// The models that `--model` can name.

#pragma once

#include <string>

#include "absl/status/statusor.h"
#include "proto/program.pb.h"

namespace gradwire {

// Whether `model` is a built-in name or ends in `.textproto`. It reads no file.
absl::Status CheckModelFlag(const std::string& model);

// A valid program. An error names the file, and the line or node.
absl::StatusOr<v1::Program> LoadModel(const std::string& model);

}  // namespace gradwire
