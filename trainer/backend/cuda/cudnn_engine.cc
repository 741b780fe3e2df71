#include "trainer/backend/cuda/cudnn_engine.h"

#include <algorithm>
#include <utility>

namespace gradwire::cuda {
namespace {

// More than cuDNN has kinds of note, with room for later versions.
constexpr int64_t kMostNotes = 32;

constexpr std::pair<cudnnBackendNumericalNote_t, const char*> kNoteNames[] = {
    {CUDNN_NUMERICAL_NOTE_TENSOR_CORE, "tensor cores"},
    {CUDNN_NUMERICAL_NOTE_DOWN_CONVERT_INPUTS, "down-converted inputs"},
    {CUDNN_NUMERICAL_NOTE_REDUCED_PRECISION_REDUCTION, "reduced-precision reduction"},
    {CUDNN_NUMERICAL_NOTE_FFT, "FFT"},
    {CUDNN_NUMERICAL_NOTE_NONDETERMINISTIC, "nondeterministic"},
    {CUDNN_NUMERICAL_NOTE_WINOGRAD, "Winograd"},
    {CUDNN_NUMERICAL_NOTE_WINOGRAD_TILE_4x4, "Winograd 4x4"},
    {CUDNN_NUMERICAL_NOTE_WINOGRAD_TILE_6x6, "Winograd 6x6"},
    {CUDNN_NUMERICAL_NOTE_WINOGRAD_TILE_13x13, "Winograd 13x13"},
};

// Each knob is written as its number in cudnnBackendKnobType_t and its value.
absl::StatusOr<std::string> DescribeKnobs(const Descriptor& config) {
  GW_ASSIGN_OR_RETURN(const auto knobs, config.Children(CUDNN_ATTR_ENGINECFG_KNOB_CHOICES,
                                                        CUDNN_BACKEND_KNOB_CHOICE_DESCRIPTOR,
                                                        CUDNN_KNOB_TYPE_COUNTS));
  std::string text = knobs.empty() ? "no knobs" : "knobs";
  for (const Descriptor& knob : knobs) {
    GW_ASSIGN_OR_RETURN(const int type,
                        knob.Value<int>(CUDNN_ATTR_KNOB_CHOICE_KNOB_TYPE, CUDNN_TYPE_KNOB_TYPE));
    GW_ASSIGN_OR_RETURN(const int64_t value, knob.Value(CUDNN_ATTR_KNOB_CHOICE_KNOB_VALUE));
    absl::StrAppend(&text, " ", type, "=", value);
  }
  return text;
}

}  // namespace

absl::StatusOr<CudnnEngine> CudnnEngine::FromConfig(const Descriptor& config) {
  GW_ASSIGN_OR_RETURN(const auto engines, config.Children(CUDNN_ATTR_ENGINECFG_ENGINE,
                                                          CUDNN_BACKEND_ENGINE_DESCRIPTOR, 1));
  if (engines.empty()) return absl::InternalError("cuDNN gave a configuration with no engine");
  const Descriptor& engine = engines.front();
  CudnnEngine result{.config = config};
  GW_ASSIGN_OR_RETURN(result.index, engine.Value(CUDNN_ATTR_ENGINE_GLOBAL_INDEX));
  GW_ASSIGN_OR_RETURN(result.notes,
                      engine.List<cudnnBackendNumericalNote_t>(
                          CUDNN_ATTR_ENGINE_NUMERICAL_NOTE, CUDNN_TYPE_NUMERICAL_NOTE, kMostNotes));
  GW_ASSIGN_OR_RETURN(const auto behavior, engine.List<int>(CUDNN_ATTR_ENGINE_BEHAVIOR_NOTE,
                                                            CUDNN_TYPE_BEHAVIOR_NOTE, kMostNotes));
  result.compiled_at_run_time =
      std::ranges::count(behavior, CUDNN_BEHAVIOR_NOTE_RUNTIME_COMPILATION) > 0;
  if (result.compiled_at_run_time) return result;
  GW_ASSIGN_OR_RETURN(result.workspace_bytes, config.Value(CUDNN_ATTR_ENGINECFG_WORKSPACE_SIZE));
  return result;
}

absl::StatusOr<Descriptor> CudnnEngine::Plan(cudnnHandle_t handle) {
  GW_ASSIGN_OR_RETURN(
      Descriptor plan,
      Descriptor::Create(CUDNN_BACKEND_EXECUTION_PLAN_DESCRIPTOR,
                         {{CUDNN_ATTR_EXECUTION_PLAN_HANDLE, CUDNN_TYPE_HANDLE, handle},
                          {CUDNN_ATTR_EXECUTION_PLAN_ENGINE_CONFIG, config}}));
  GW_ASSIGN_OR_RETURN(workspace_bytes, plan.Value(CUDNN_ATTR_EXECUTION_PLAN_WORKSPACE_SIZE));
  return plan;
}

bool CudnnEngine::Has(cudnnBackendNumericalNote_t note) const {
  return std::ranges::count(notes, note) > 0;
}

std::string CudnnEngine::ToString() const {
  std::string text =
      absl::StrCat("engine ", index, " (", DescribeKnobs(config).value_or("unknown knobs"));
  for (const auto& [note, name] : kNoteNames) {
    if (Has(note)) absl::StrAppend(&text, "; ", name);
  }
  return absl::StrCat(text, "; workspace ", workspace_bytes, " bytes)");
}

absl::StatusOr<std::vector<CudnnEngine>> RankEngines(const Descriptor& graph,
                                                     cudnnBackendHeurMode_t mode) {
  GW_ASSIGN_OR_RETURN(
      const Descriptor heuristic,
      Descriptor::Create(CUDNN_BACKEND_ENGINEHEUR_DESCRIPTOR,
                         {{CUDNN_ATTR_ENGINEHEUR_OPERATION_GRAPH, graph},
                          {CUDNN_ATTR_ENGINEHEUR_MODE, CUDNN_TYPE_HEUR_MODE, mode}}));
  GW_ASSIGN_OR_RETURN(const int64_t count, heuristic.CountChildren(CUDNN_ATTR_ENGINEHEUR_RESULTS));
  GW_ASSIGN_OR_RETURN(
      const auto configs,
      heuristic.Children(CUDNN_ATTR_ENGINEHEUR_RESULTS, CUDNN_BACKEND_ENGINECFG_DESCRIPTOR, count));
  std::vector<CudnnEngine> engines;
  absl::Status failure;
  for (const Descriptor& config : configs) {
    absl::StatusOr<CudnnEngine> engine = CudnnEngine::FromConfig(config);
    if (engine.ok()) {
      engines.push_back(*std::move(engine));
    } else if (!absl::IsUnimplemented(engine.status())) {
      failure.Update(engine.status());
    }
  }
  if (engines.empty() && !failure.ok()) return failure;
  return engines;
}

}  // namespace gradwire::cuda
