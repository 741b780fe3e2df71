#include "trainer/backend/cuda/conv_plan.h"

#include <algorithm>

#include "absl/strings/str_format.h"
#include "common/base/report.h"
#include "trainer/backend/cuda/status.h"

namespace gradwire::cuda {
namespace {

// The numbers by which a graph and a call refer to the tensors.
constexpr int64_t kX = 1, kWeights = 2, kY = 3;

// Sizes in cuDNN's order, which has the channels second whatever the layout in memory.
using Sizes = std::array<int64_t, 4>;

Sizes InputSizes(const ConvOp& op) { return {op.batch, op.in_channels, op.height.in, op.width.in}; }
Sizes OutputSizes(const ConvOp& op) {
  return {op.batch, op.out_channels, op.height.out, op.width.out};
}
// cuDNN infers the number of groups from the second size.
Sizes WeightSizes(const ConvOp& op) {
  return {op.out_channels, op.in_channels / op.groups, op.height.kernel, op.width.kernel};
}

absl::StatusOr<Descriptor> ChannelsLastTensor(int64_t id, const Sizes& sizes, DType type) {
  // No engine asks for more.
  constexpr int64_t kAlignment = 16;
  const auto [n, c, h, w] = sizes;
  const Sizes strides = {h * w * c, 1, w * c, c};
  const cudnnDataType_t element = type == DType::kBFloat16 ? CUDNN_DATA_BFLOAT16 : CUDNN_DATA_FLOAT;
  return Descriptor::Create(CUDNN_BACKEND_TENSOR_DESCRIPTOR,
                            {{CUDNN_ATTR_TENSOR_DATA_TYPE, CUDNN_TYPE_DATA_TYPE, element},
                             {CUDNN_ATTR_TENSOR_DIMENSIONS, sizes},
                             {CUDNN_ATTR_TENSOR_STRIDES, strides},
                             {CUDNN_ATTR_TENSOR_UNIQUE_ID, CUDNN_TYPE_INT64, id},
                             {CUDNN_ATTR_TENSOR_BYTE_ALIGNMENT, CUDNN_TYPE_INT64, kAlignment}});
}

absl::StatusOr<Descriptor> Window(const Sweep& h, const Sweep& w) {
  const int64_t padding[] = {h.padding, w.padding}, stride[] = {h.stride, w.stride},
                dilation[] = {h.dilation, w.dilation};
  return Descriptor::Create(
      CUDNN_BACKEND_CONVOLUTION_DESCRIPTOR,
      {{CUDNN_ATTR_CONVOLUTION_COMP_TYPE, CUDNN_TYPE_DATA_TYPE, CUDNN_DATA_FLOAT},
       {CUDNN_ATTR_CONVOLUTION_CONV_MODE, CUDNN_TYPE_CONVOLUTION_MODE, CUDNN_CROSS_CORRELATION},
       {CUDNN_ATTR_CONVOLUTION_SPATIAL_DIMS, CUDNN_TYPE_INT64, int64_t{2}},
       {CUDNN_ATTR_CONVOLUTION_PRE_PADDINGS, padding},
       {CUDNN_ATTR_CONVOLUTION_POST_PADDINGS, padding},
       {CUDNN_ATTR_CONVOLUTION_FILTER_STRIDES, stride},
       {CUDNN_ATTR_CONVOLUTION_DILATIONS, dilation}});
}

// cuDNN has other names for the same attributes in each pass.
struct PassNames {
  cudnnBackendDescriptorType_t operation;
  cudnnBackendAttributeName_t x, weights, y, window, alpha, beta;
};

// In the order of ConvOp::Pass.
constexpr PassNames kPassNames[] = {
    {CUDNN_BACKEND_OPERATION_CONVOLUTION_FORWARD_DESCRIPTOR,
     CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_X, CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_W,
     CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_Y, CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_CONV_DESC,
     CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_ALPHA, CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_BETA},
    {CUDNN_BACKEND_OPERATION_CONVOLUTION_BACKWARD_DATA_DESCRIPTOR,
     CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_DX, CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_W,
     CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_DY,
     CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_CONV_DESC,
     CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_ALPHA,
     CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_BETA},
    {CUDNN_BACKEND_OPERATION_CONVOLUTION_BACKWARD_FILTER_DESCRIPTOR,
     CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_X, CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_DW,
     CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_DY,
     CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_CONV_DESC,
     CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_ALPHA,
     CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_BETA},
};

absl::StatusOr<Descriptor> BuildGraph(cudnnHandle_t handle, const ConvOp& op, DType type) {
  GW_ASSIGN_OR_RETURN(const Descriptor x, ChannelsLastTensor(kX, InputSizes(op), type));
  GW_ASSIGN_OR_RETURN(const Descriptor w, ChannelsLastTensor(kWeights, WeightSizes(op), type));
  GW_ASSIGN_OR_RETURN(const Descriptor y, ChannelsLastTensor(kY, OutputSizes(op), type));
  GW_ASSIGN_OR_RETURN(const Descriptor window, Window(op.height, op.width));
  const PassNames& names = kPassNames[op.pass];
  // With a beta of 0, the output need not hold numbers beforehand.
  GW_ASSIGN_OR_RETURN(const Descriptor operation,
                      Descriptor::Create(names.operation, {{names.x, x},
                                                           {names.weights, w},
                                                           {names.y, y},
                                                           {names.window, window},
                                                           {names.alpha, CUDNN_TYPE_FLOAT, 1.0f},
                                                           {names.beta, CUDNN_TYPE_FLOAT, 0.0f}}));
  // The handle names the GPU, here and in the plan. cuDNN's header marks both attributes as
  // deprecated, but PyTorch sets them too, so this is the best-tested way to plan.
  return Descriptor::Create(CUDNN_BACKEND_OPERATIONGRAPH_DESCRIPTOR,
                            {{CUDNN_ATTR_OPERATIONGRAPH_HANDLE, CUDNN_TYPE_HANDLE, handle},
                             {CUDNN_ATTR_OPERATIONGRAPH_OPS, operation}});
}

// cuDNN 9.19 has no numerical note on this engine for weight gradients. Its workspace is that of
// Winograd's tiles, and on an H100 its error in float32 is 1e-3 with a 5x5 kernel.
void AddMissingNotes(ConvOp::Pass pass, CudnnEngine& engine) {
  constexpr int64_t kUnfusedWinograd = 17;
  if (pass == ConvOp::kWeights && engine.index == kUnfusedWinograd)
    engine.notes.push_back(CUDNN_NUMERICAL_NOTE_WINOGRAD);
}

bool IsAcceptable(const CudnnEngine& engine, const ConvPlanOptions& options) {
  // Compiling would need NVRTC where the trainer runs, and would delay its first step.
  if (engine.compiled_at_run_time) return false;
  return std::ranges::all_of(engine.notes, [&](cudnnBackendNumericalNote_t note) {
    switch (note) {
      case CUDNN_NUMERICAL_NOTE_TENSOR_CORE:
        return options.tf32 || options.type == DType::kBFloat16;
      // Engines that use TF32 have only the note above. Down-converting may narrow the range too.
      case CUDNN_NUMERICAL_NOTE_DOWN_CONVERT_INPUTS:
      case CUDNN_NUMERICAL_NOTE_REDUCED_PRECISION_REDUCTION:
        return false;
      case CUDNN_NUMERICAL_NOTE_NONDETERMINISTIC:
      case CUDNN_NUMERICAL_NOTE_FFT:
      case CUDNN_NUMERICAL_NOTE_WINOGRAD:
      case CUDNN_NUMERICAL_NOTE_WINOGRAD_TILE_4x4:
      case CUDNN_NUMERICAL_NOTE_WINOGRAD_TILE_6x6:
      case CUDNN_NUMERICAL_NOTE_WINOGRAD_TILE_13x13:
        return !options.deterministic;
      default:
        return true;
    }
  });
}

// The bytes of x and y together.
size_t ImageBytes(const ConvOp& op, DType type) {
  const auto count = [](const Sizes& s) { return s[0] * s[1] * s[2] * s[3]; };
  return (count(InputSizes(op)) + count(OutputSizes(op))) * SizeOf(type);
}

// cuDNN does not say which engines transpose or pad the images, but the copies need a workspace of
// a quarter of the images or more. Partial sums need much less.
size_t SmallWorkspace(size_t image_bytes) { return std::max<size_t>(image_bytes / 8, 1 << 20); }

// Changes the heuristic's order in two ways.
void Reorder(std::vector<CudnnEngine>& engines, size_t image_bytes) {
  // Tensor cores outrun the memory, so an engine that uses them and copies no image goes first.
  // Without tensor cores, the engines that copy nothing are cuDNN's slow general ones.
  if (!engines.empty() && engines.front().Has(CUDNN_NUMERICAL_NOTE_TENSOR_CORE)) {
    std::stable_partition(engines.begin(), engines.end(), [&](const CudnnEngine& engine) {
      return engine.Has(CUDNN_NUMERICAL_NOTE_TENSOR_CORE) &&
             engine.workspace_bytes <= SmallWorkspace(image_bytes);
    });
  }
  // A huge workspace goes last. The limit ignores the free memory, which differs between runs.
  std::stable_partition(engines.begin(), engines.end(), [&](const CudnnEngine& engine) {
    return engine.workspace_bytes <= std::max<size_t>(2 * image_bytes, 1 << 30);
  });
}

// cuDNN reports no error when its library of engines or of heuristics fails to load. It just offers
// no precompiled engine, even for the plainest convolution.
absl::Status CheckInstallation(cudnnHandle_t handle) {
  const ConvOp plain = {.batch = 1, .in_channels = 8, .out_channels = 8};
  GW_ASSIGN_OR_RETURN(const Descriptor graph, BuildGraph(handle, plain, DType::kFloat32));
  GW_ASSIGN_OR_RETURN(const auto engines, RankEngines(graph, CUDNN_HEUR_MODE_A));
  if (!std::ranges::all_of(engines, &CudnnEngine::compiled_at_run_time)) return absl::OkStatus();
  return Refused(
      "cuDNN offers no engine for any convolution; check that it supports this GPU, and that "
      "libcudnn_engines_precompiled.so.9 and libcudnn_heuristic.so.9 can be loaded");
}

}  // namespace

std::string Describe(const ConvOp& op) {
  constexpr const char* kPasses[] = {"forward pass", "input gradient", "weight gradient"};
  const Sweep &h = op.height, &w = op.width;
  return absl::StrFormat(
      "the %s of a convolution from [%d, %d, %d, %d] to %d channels (kernel %dx%d, stride %dx%d, "
      "padding %dx%d, dilation %dx%d, %d groups)",
      kPasses[op.pass], op.batch, op.in_channels, h.in, w.in, op.out_channels, h.kernel, w.kernel,
      h.stride, w.stride, h.padding, w.padding, h.dilation, w.dilation, op.groups);
}

// Most engines pad both ends of an axis alike, and the backward passes want less padding than the
// window.
bool CudnnCanPad(const Sweep& s) {
  const int64_t slack = s.in + 2 * s.padding - s.span();
  return s.padding < s.span() && slack >= 0 && slack / s.stride + 1 == s.out;
}

std::optional<ProductOp> ProductInPlaceOf(const ConvOp& op, const ConvPlanOptions& options) {
  const auto pointwise = [](const Sweep& s) {
    return s.kernel == 1 && s.stride == 1 && s.in == s.out;
  };
  const int64_t pixels = op.batch * op.height.out * op.width.out;
  if (options.tf32 || options.type != DType::kFloat32 || op.pass == ConvOp::kWeights ||
      op.groups != 1 || !pointwise(op.height) || !pointwise(op.width) || pixels > INT32_MAX) {
    return std::nullopt;
  }
  const bool forward = op.pass == ConvOp::kForward;
  return ProductOp{.m = pixels,
                   .n = forward ? op.out_channels : op.in_channels,
                   .k = forward ? op.in_channels : op.out_channels,
                   .transpose_b = forward,
                   .has_bias = op.has_bias};
}

absl::StatusOr<std::unique_ptr<ConvPlan>> ConvPlan::Create(cudnnHandle_t handle, const ConvOp& op,
                                                           const ConvPlanOptions& options) {
  GW_CHECK(options.type == DType::kFloat32 || options.type == DType::kBFloat16);
  std::unique_ptr<ConvPlan> plan(new ConvPlan(handle, op, options));
  const absl::Status status = plan->Prepare();
  if (status.ok()) return plan;
  if (absl::IsUnimplemented(status)) {
    const absl::Status installation = CheckInstallation(handle);
    if (absl::IsFailedPrecondition(installation)) return Annotate(installation, Describe(op));
  }
  return Annotate(status, Describe(op));
}

absl::Status ConvPlan::Prepare() {
  GW_ASSIGN_OR_RETURN(graph_, BuildGraph(handle_, op_, options_.type));
  GW_RETURN_IF_ERROR(AddCandidates(CUDNN_HEUR_MODE_A));
  GW_RETURN_IF_ERROR(UseNextEngine(SIZE_MAX));
  // Spare engines are seldom used, so only a small workspace is set aside for their sake.
  workspace_bytes_ = engine_.workspace_bytes;
  for (const CudnnEngine& spare : untried_) {
    if (spare.workspace_bytes <= SmallWorkspace(ImageBytes(op_, options_.type)))
      workspace_bytes_ = std::max(workspace_bytes_, spare.workspace_bytes);
  }
  return absl::OkStatus();
}

absl::Status ConvPlan::AddCandidates(cudnnBackendHeurMode_t mode) {
  absl::StatusOr<std::vector<CudnnEngine>> engines = RankEngines(graph_, mode);
  if (absl::IsUnimplemented(engines.status())) return absl::OkStatus();
  GW_RETURN_IF_ERROR(engines.status());
  for (CudnnEngine& engine : *engines) AddMissingNotes(op_.pass, engine);
  std::erase_if(*engines, [&](const CudnnEngine& one) { return !IsAcceptable(one, options_); });
  Reorder(*engines, ImageBytes(op_, options_.type));
  untried_.insert(untried_.end(), engines->begin(), engines->end());
  return absl::OkStatus();
}

absl::Status ConvPlan::UseNextEngine(size_t workspace_limit) {
  while (!untried_.empty() || !asked_for_fallbacks_) {
    if (untried_.empty()) {
      // This list takes several times as long to get as the first, and is seldom needed.
      asked_for_fallbacks_ = true;
      GW_RETURN_IF_ERROR(AddCandidates(CUDNN_HEUR_MODE_FALLBACK));
      continue;
    }
    CudnnEngine engine = std::move(untried_.front());
    untried_.pop_front();
    const absl::StatusOr<Descriptor> plan = engine.Plan(handle_);
    if (!plan.ok() && !absl::IsUnimplemented(plan.status())) RecordFailure(engine, plan.status());
    if (!plan.ok() || engine.workspace_bytes > workspace_limit) continue;
    engine_ = std::move(engine);
    plan_ = *plan;
    return absl::OkStatus();
  }
  if (!failure_.ok()) return Annotate(failure_, "no engine of cuDNN works");
  return absl::UnimplementedError("cuDNN has no acceptable engine");
}

void ConvPlan::RecordFailure(const CudnnEngine& engine, const absl::Status& status) {
  if (!failure_.ok()) return;
  failure_ = Annotate(status, engine.ToString());
  Log(absl::StrCat("warning: another engine will compute ", Describe(op_),
                   ", so its last bits may differ from other runs': ", failure_.message()));
}

std::string ConvPlan::engine() const {
  if (failure_.ok()) return engine_.ToString();
  return absl::StrCat(engine_.ToString(), ", after a failure of ", failure_.message());
}

absl::Status ConvPlan::Bind(const Tensors& tensors) {
  const std::array addresses = {tensors.x, tensors.weights, tensors.y, tensors.workspace};
  if (variant_pack_.get() != nullptr && addresses == addresses_) return absl::OkStatus();
  constexpr int64_t kIds[] = {kX, kWeights, kY};
  void* const data[] = {tensors.x, tensors.weights, tensors.y};
  GW_ASSIGN_OR_RETURN(variant_pack_,
                      Descriptor::Create(CUDNN_BACKEND_VARIANT_PACK_DESCRIPTOR,
                                         {{CUDNN_ATTR_VARIANT_PACK_UNIQUE_IDS, kIds},
                                          {CUDNN_ATTR_VARIANT_PACK_DATA_POINTERS, data},
                                          {CUDNN_ATTR_VARIANT_PACK_WORKSPACE, CUDNN_TYPE_VOID_PTR,
                                           tensors.workspace}}));
  addresses_ = addresses;
  return absl::OkStatus();
}

absl::Status ConvPlan::Run(const Tensors& tensors) {
  absl::Status status = Bind(tensors);
  while (status.ok()) {
    status = GW_CUDA(cudnnBackendExecute, handle_, plan_.get(), variant_pack_.get());
    if (status.ok()) return status;
    RecordFailure(engine_, status);
    status = UseNextEngine(workspace_bytes_);
  }
  return Annotate(status, Describe(op_));
}

}  // namespace gradwire::cuda
