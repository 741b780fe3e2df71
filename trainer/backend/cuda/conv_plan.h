// Chooses and runs cuDNN's engines for one pass of a convolution, through the graph API.

#pragma once

#include <cudnn.h>

#include <array>
#include <deque>
#include <memory>
#include <optional>
#include <string>

#include "absl/status/statusor.h"
#include "trainer/backend/cuda/cudnn_engine.h"
#include "trainer/ops/dtype.h"
#include "trainer/ops/ops.h"

namespace gradwire::cuda {

// Names the pass and the shape, for messages.
std::string Describe(const ConvOp& op);

// Whether cuDNN can apply this axis's padding. If it cannot for either axis, the caller pads the
// image and plans a convolution with no padding.
bool CudnnCanPad(const Sweep& s);

struct ConvPlanOptions {
  // The type of all three tensors: float32 or bf16. Sums are float32 in either case.
  DType type = DType::kFloat32;
  // Lets tensor cores round float32 inputs to TF32.
  bool tf32 = false;
  // Rules out engines whose results differ between runs, and FFT and Winograd transforms.
  bool deterministic = true;
};

// The matrix product to run in place of cuDNN, if there is one. Without tensor cores, cuDNN's fast
// engines transpose both images of a 1x1 convolution in its forward pass and its input gradient.
std::optional<ProductOp> ProductInPlaceOf(const ConvOp& op, const ConvPlanOptions& options);

// The choice depends only on the shape, the options, the model of GPU and cuDNN's version, so every
// run chooses alike. The op's bias is ignored. Every error names the shape. It is for one thread.
class ConvPlan {
 public:
  // Returns UNIMPLEMENTED only if cuDNN has no acceptable engine. `handle` must outlive the plan.
  static absl::StatusOr<std::unique_ptr<ConvPlan>> Create(cudnnHandle_t handle, const ConvOp& op,
                                                          const ConvPlanOptions& options);

  // Enough for every engine that Run may try.
  size_t workspace_bytes() const { return workspace_bytes_; }
  // Describes the engine in use: its index, knobs, numerical notes and workspace, and the first
  // failure of an engine before it, if there was one.
  std::string engine() const;

  // Device memory, aligned to 64 bytes. The pass decides which tensor is written.
  struct Tensors {
    // [batch, height, width, in_channels]
    void* x;
    // [out_channels, kernel height, kernel width, in_channels / groups]
    void* weights;
    // [batch, height, width, out_channels]
    void* y;
    void* workspace;
  };
  // Enqueues the pass on the handle's stream. If an engine fails, Run tries the next one, and keeps
  // to that one in later calls.
  absl::Status Run(const Tensors& tensors);

 private:
  ConvPlan(cudnnHandle_t handle, const ConvOp& op, const ConvPlanOptions& options)
      : handle_(handle), op_(op), options_(options) {}

  absl::Status Prepare();
  // Asks one of cuDNN's heuristics, and appends the acceptable engines to `untried_`, best first.
  absl::Status AddCandidates(cudnnBackendHeurMode_t mode);
  // Moves on to the next engine that cuDNN can plan within `workspace_limit` bytes.
  absl::Status UseNextEngine(size_t workspace_limit);
  void RecordFailure(const CudnnEngine& engine, const absl::Status& status);
  absl::Status Bind(const Tensors& tensors);

  const cudnnHandle_t handle_;
  const ConvOp op_;
  const ConvPlanOptions options_;
  Descriptor graph_;
  std::deque<CudnnEngine> untried_;
  bool asked_for_fallbacks_ = false;
  // The first failure of an engine, other than a refusal to plan this shape.
  absl::Status failure_;
  size_t workspace_bytes_ = 0;

  CudnnEngine engine_;
  Descriptor plan_;
  // The addresses of the last call, and cuDNN's descriptor of them.
  std::array<void*, 4> addresses_{};
  Descriptor variant_pack_;
};

}  // namespace gradwire::cuda
