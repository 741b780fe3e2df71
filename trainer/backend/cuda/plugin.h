// The CUDA back end is a library that is loaded at run time, so that the programs start without
// CUDA. It is only for the build that it comes from.

#pragma once

#include <optional>
#include <string>

#include "trainer/backend/backend.h"

namespace gradwire {

struct CudaOptions {
  // Among the visible GPUs. Without it, the trainers of a machine take them in turn.
  std::optional<int> gpu;
  int local_rank = 0;
  // Of the GPU's memory, for tensors and workspaces.
  double memory_fraction = 1;
  bool deterministic = true;
  bool tf32 = false;
  // The job will multiply bf16, which older GPUs cannot.
  bool bf16 = false;
};

struct OpenedDevice {
  // Use it from the thread that opened it.
  std::unique_ptr<Backend> backend;
  // "cuda:0 (NVIDIA H100, 85.0 GB)".
  std::string name;
};

// Loads the plugin at `path`, or if that is empty the one beside this program or on PATH.
// FAILED_PRECONDITION says what the machine lacks. Any other error is one of a GPU that is there,
// or of `path`.
absl::StatusOr<OpenedDevice> OpenCudaPlugin(const std::string& path, const CudaOptions& options);

// What the plugin exports.
extern "C" [[gnu::visibility("default")]] const char* GradwireCudaVersion();
extern "C" [[gnu::visibility("default")]] void GradwireOpenCuda(
    const CudaOptions& options, absl::StatusOr<OpenedDevice>* opened);

}  // namespace gradwire
