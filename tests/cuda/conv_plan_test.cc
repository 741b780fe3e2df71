// The planner of convolutions, with the engines that the real cuDNN has for an H100.

#include "trainer/backend/cuda/conv_plan.h"

#include <map>
#include <set>

#include "absl/strings/match.h"
#include "common/base/testing.h"
#include "common/tensor/half.h"
#include "tests/conformance/random_program.h"
#include "tests/conformance/suite.h"
#include "tests/cuda/emulator.h"
#include "trainer/backend/cuda/status.h"
#include "trainer/models/models.h"
#include "trainer/ops/compile.h"

namespace gradwire::cuda {
namespace {

using emulator::observations;
using emulator::settings;
using testing::ContainsRegex;
using testing::Each;
using testing::HasSubstr;
using testing::Not;

constexpr ConvPlanOptions kFloat32, kTf32 = {.tf32 = true}, kBf16 = {.type = DType::kBFloat16};
constexpr char kInexactNotes[] = "down-converted|reduced-precision|nondeterministic|FFT|Winograd";

// Returns the convolutions of a training step.
std::vector<ConvOp> Convolutions(const v1::Program& program, int64_t batch, Loss loss) {
  std::vector<ConvOp> ops;
  const Graph graph = Must(Compile(program, {.rows = batch, .training = true}, loss));
  for (const Graph::Instruction& instruction : graph.instructions) {
    if (const auto* op = std::get_if<ConvOp>(&instruction.op)) ops.push_back(*op);
  }
  return ops;
}

std::vector<ConvOp> Convolutions(const std::string& model, int64_t batch) {
  Notes notes;
  return Convolutions(Must(LoadModel(model, {}, notes)).program, batch, Loss::kCrossEntropy);
}

int64_t InputCount(const ConvOp& op) {
  return op.batch * op.height.in * op.width.in * op.in_channels;
}
int64_t OutputCount(const ConvOp& op) {
  return op.batch * op.height.out * op.width.out * op.out_channels;
}

// A 1x1 convolution, each of whose outputs is the sum of 32 products in every pass.
ConvOp Pointwise(ConvOp::Pass pass = ConvOp::kForward) {
  const Sweep axis = {.in = 4, .out = 4};
  return {.pass = pass,
          .batch = 2,
          .in_channels = 32,
          .out_channels = 32,
          .height = axis,
          .width = axis};
}
constexpr char kPointwiseShape[] = "of a convolution from [2, 32, 4, 4] to 32 channels (kernel 1x1";

class ConvPlanTest : public testing::Test {
 protected:
  ConvPlanTest() {
    settings() = {.real_engine_order = true};
    observations() = {};
    EXPECT_OK(GW_CUDA(cudaStreamCreateWithFlags, stream_.out(), cudaStreamNonBlocking));
    EXPECT_OK(GW_CUDA(cudnnCreate, handle_.out()));
    EXPECT_OK(GW_CUDA(cudnnSetStream, handle_, stream_));
  }

  absl::StatusOr<std::unique_ptr<ConvPlan>> Plan(const ConvOp& op,
                                                 const ConvPlanOptions& options = {}) {
    return ConvPlan::Create(handle_, op, options);
  }

  // Returns device memory that lasts until the test ends.
  void* Allocate(size_t bytes) {
    EXPECT_OK(GW_CUDA(cudaMalloc, memory_.emplace_back().out(), bytes));
    return memory_.back();
  }

  // Runs a plan of Pointwise(pass) with every input set to `value`, and returns the output. Calls
  // with one plan share their device memory.
  template <typename T = float>
  absl::StatusOr<std::vector<float>> Run(ConvPlan& plan, float value = 1,
                                         ConvOp::Pass pass = ConvOp::kForward) {
    constexpr int kCount = 32 * 32;
    const auto [entry, is_new] = tensors_.try_emplace(&plan);
    ConvPlan::Tensors& t = entry->second;
    if (is_new) {
      t = {Allocate(kCount * sizeof(T)), Allocate(kCount * sizeof(T)), Allocate(kCount * sizeof(T)),
           Allocate(plan.workspace_bytes())};
    }
    emulator::Enqueue(stream_, [t, value] {
      for (void* data : {t.x, t.weights, t.y}) std::fill_n(static_cast<T*>(data), kCount, T(value));
    });
    GW_RETURN_IF_ERROR(plan.Run(t));
    const T* output = static_cast<T*>(std::array{t.y, t.x, t.weights}[pass]);
    std::vector<float> values(kCount);
    emulator::Enqueue(stream_, [&] {
      for (int i = 0; i < kCount; ++i) values[i] = float(output[i]);
    });
    GW_RETURN_IF_ERROR(GW_CUDA(cudaStreamSynchronize, stream_));
    return values;
  }

  // Counts the calls of se_resnext50 at batch 64 whose workspace is large enough for copies of the
  // images, by kind of layer.
  std::map<std::string, int> CountCopyingCalls(const ConvPlanOptions& options) {
    std::map<std::string, int> counts;
    for (const ConvOp& op : Convolutions("se_resnext50", 64)) {
      if (ProductInPlaceOf(op, options)) continue;
      const size_t images = (InputCount(op) + OutputCount(op)) * SizeOf(options.type);
      const size_t workspace = Must(Plan(op, options))->workspace_bytes();
      EXPECT_LE(workspace, size_t{1} << 29) << Describe(op);
      if (workspace <= images / 8) continue;
      const char* layer = op.in_channels == 3 ? "stem " : op.groups > 1 ? "grouped " : "1x1 ";
      ++counts[absl::StrCat(layer, std::array{"forward", "data", "weights"}[op.pass])];
    }
    return counts;
  }

 private:
  Handle<cudaStream_t, cudaStreamDestroy> stream_;
  Handle<cudnnHandle_t, cudnnDestroy> handle_;
  std::deque<Handle<void*, cudaFree>> memory_;
  std::map<const ConvPlan*, ConvPlan::Tensors> tensors_;
};

TEST_F(ConvPlanTest, EveryConvolutionOfTheBuiltInModelsHasAnExactEngine) {
  for (const auto& [model, calls] : {std::pair{"lenet", 5}, {"se_resnext50", 158}}) {
    for (const int batch : {1, 7, 64, 256}) {
      const std::vector<ConvOp> ops = Convolutions(model, batch);
      EXPECT_EQ(ops.size(), calls);
      std::set<std::string> seen;
      for (const ConvOp& op : ops) {
        if (!seen.insert(Describe(op)).second) continue;
        SCOPED_TRACE(Describe(op));
        EXPECT_TRUE(CudnnCanPad(op.height) && CudnnCanPad(op.width));
        for (const ConvPlanOptions& options : {kFloat32, kTf32, kBf16}) {
          const std::string engine = Must(Plan(op, options))->engine();
          EXPECT_THAT(engine, Not(ContainsRegex(kInexactNotes)));
          EXPECT_THAT(engine, Not(ContainsRegex("failure|unknown")));
          if (!options.tf32 && options.type == DType::kFloat32) {
            EXPECT_THAT(engine, Not(HasSubstr("tensor cores")));
          } else if (calls == 158 && batch >= 64) {
            EXPECT_THAT(engine, HasSubstr("tensor cores"));
          }
        }
      }
    }
  }
}

TEST_F(ConvPlanTest, FewCallsCopyTheirImages) {
  if (cudnnGetVersion() / 100 != 919) GTEST_SKIP() << "the counts are those of cuDNN 9.19";
  using Counts = std::map<std::string, int>;
  // Tensor cores need the stem's 3 channels padded to 4 or 8.
  EXPECT_EQ(CountCopyingCalls(kBf16), (Counts{{"stem forward", 1}, {"stem weights", 1}}));
  // In TF32, every engine with tensor cores copies for a grouped weight gradient, and for a grouped
  // input gradient with a stride.
  EXPECT_EQ(
      CountCopyingCalls(kTf32),
      (Counts{
          {"stem forward", 1}, {"stem weights", 1}, {"grouped data", 3}, {"grouped weights", 16}}));
  // Without tensor cores, cuDNN's fast engines are for channels first. The 1x1 convolutions that
  // remain have a stride.
  EXPECT_EQ(CountCopyingCalls(kFloat32), (Counts{{"1x1 forward", 3},
                                                 {"1x1 data", 3},
                                                 {"grouped forward", 2},
                                                 {"grouped data", 13},
                                                 {"grouped weights", 16}}));
}

TEST_F(ConvPlanTest, TheRandomProgramsHaveEnginesInEachPrecision) {
  int planned = 0;
  for (uint32_t seed = 0; seed < kPrograms; ++seed) {
    const v1::Program program = RandomProgram(seed);
    for (ConvOp op : Convolutions(program, 1 + seed % 5, Loss::kMse)) {
      if (!CudnnCanPad(op.height) || !CudnnCanPad(op.width)) {
        for (Sweep* s : {&op.height, &op.width}) {
          s->in = (s->out - 1) * s->stride + s->span();
          s->padding = s->padding_end = 0;
        }
      }
      for (const ConvPlanOptions& options : {kFloat32, kTf32, kBf16}) EXPECT_OK(Plan(op, options));
      ++planned;
    }
  }
  EXPECT_GT(planned, 100);
}

TEST_F(ConvPlanTest, TensorsMayHaveMoreThanTwoBillionElements) {
  for (const ConvOp& op : Convolutions("se_resnext50", 3000)) {
    if (op.in_channels != 3) continue;
    EXPECT_GT(OutputCount(op), INT32_MAX);
    for (const ConvPlanOptions& options : {kFloat32, kTf32, kBf16})
      EXPECT_THAT(Must(Plan(op, options))->engine(), Not(ContainsRegex(kInexactNotes)));
  }
}

TEST_F(ConvPlanTest, EachPassRoundsAsItsPrecisionSays) {
  settings().real_engine_order = false;
  // TF32 rounds this to 1.
  constexpr float kFine = 1 + 0x1p-12f;
  std::vector<std::unique_ptr<ConvPlan>> plans;
  for (const ConvOp::Pass pass : {ConvOp::kForward, ConvOp::kData, ConvOp::kWeights}) {
    const auto plan = [&](const ConvPlanOptions& options) -> ConvPlan& {
      return *plans.emplace_back(Must(Plan(Pointwise(pass), options)));
    };
    EXPECT_THAT(Must(Run(plan(kFloat32), kFine, pass)), Each(32 * kFine * kFine));
    EXPECT_THAT(Must(Run(plan(kTf32), kFine, pass)), Each(32));
    // The exact sum is 32.5 + 2^-9.
    EXPECT_THAT(Must(Run<BFloat16>(plan(kBf16), 1 + 0x1p-7f, pass)), Each(32.5));
  }
  EXPECT_FALSE(observations().inexact_algorithm);
}

TEST_F(ConvPlanTest, NondeterministicEnginesMustBeAskedFor) {
  settings().real_engine_order = false;
  const ConvOp op = Pointwise(ConvOp::kWeights);
  EXPECT_THAT(Must(Plan(op, {.deterministic = false}))->engine(), ContainsRegex(kInexactNotes));
  EXPECT_THAT(Must(Plan(op))->engine(), Not(ContainsRegex(kInexactNotes)));
}

TEST_F(ConvPlanTest, RepeatedCallsDescribeNothingAnew) {
  const auto plan = Must(Plan(Pointwise()));
  EXPECT_EQ(observations().heuristics, 1);
  for (int call = 0; call < 3; ++call) EXPECT_THAT(Must(Run(*plan)), Each(32));
  EXPECT_EQ(observations().heuristics, 1);
  EXPECT_EQ(observations().variant_packs, 1);
}

TEST_F(ConvPlanTest, AnEngineThatCannotBePlannedIsPassedOver) {
  const std::string first = Must(Plan(Pointwise()))->engine();
  settings().failing_plans = 1;
  const auto plan = Must(Plan(Pointwise()));
  EXPECT_THAT(plan->engine(), HasSubstr(", after a failure of " + first));
  EXPECT_THAT(Must(Run(*plan)), Each(32));
}

TEST_F(ConvPlanTest, AnEngineThatFailsToRunIsReplacedForGood) {
  const auto plan = Must(Plan(Pointwise()));
  const std::string first = plan->engine();
  settings().failing_convolutions = 1;
  testing::internal::CaptureStderr();
  EXPECT_THAT(Must(Run(*plan)), Each(32));
  EXPECT_THAT(testing::internal::GetCapturedStderr(), HasSubstr("warning: another engine"));
  const std::string second = plan->engine();
  EXPECT_FALSE(absl::StartsWith(second, first));
  EXPECT_THAT(second, HasSubstr(", after a failure of " + first));
  EXPECT_THAT(Must(Run(*plan, 2)), Each(128));
  EXPECT_EQ(plan->engine(), second);
  EXPECT_EQ(observations().convolutions, 3);
}

// The emulator aborts if an engine's workspace is larger than the one that it is given.
TEST_F(ConvPlanTest, WhenEveryEngineFailsTheErrorNamesTheFirstAndTheShape) {
  const auto plan = Must(Plan(Pointwise(), kTf32));
  const std::string first = plan->engine();
  settings().failing_convolutions = 1000;
  const absl::Status status = Run(*plan).status();
  EXPECT_TRUE(absl::IsInternal(status)) << status;
  EXPECT_ERROR(status, kPointwiseShape);
  EXPECT_ERROR(status, first + ": cudnnBackendExecute: CUDNN_STATUS_NOT_SUPPORTED");
  EXPECT_GT(observations().convolutions, 3);
  EXPECT_EQ(observations().heuristics, 2);
}

TEST_F(ConvPlanTest, OnlyALackOfEnginesIsUnimplemented) {
  using enum absl::StatusCode;
  const std::pair<emulator::Settings, absl::StatusCode> cases[] = {
      {{.no_convolution_algorithms = true}, kUnimplemented},
      {{.cudnn_engines_missing = true}, kFailedPrecondition},
      {{.heuristics_status = CUDNN_STATUS_SUBLIBRARY_LOADING_FAILED}, kFailedPrecondition},
      {{.heuristics_status = CUDNN_STATUS_NOT_SUPPORTED_SUBLIBRARY_UNAVAILABLE},
       kFailedPrecondition},
      {{.heuristics_status = CUDNN_STATUS_INTERNAL_ERROR}, kInternal},
      {{.failing_plans = 1000}, kInternal}};
  for (const auto& [fault, code] : cases) {
    settings() = fault;
    const absl::Status status = Plan(Pointwise()).status();
    EXPECT_EQ(status.code(), code) << status;
    EXPECT_ERROR(status, kPointwiseShape);
  }
}

TEST_F(ConvPlanTest, AShapeThatTheRealLibraryRefusesIsUnimplemented) {
  const ConvOp op = {.batch = int64_t{1} << 32, .in_channels = 1, .out_channels = 1};
  const absl::Status status = Plan(op).status();
  EXPECT_TRUE(absl::IsUnimplemented(status)) << status;
  EXPECT_ERROR(status, "from [4294967296, 1, 1, 1]");
}

TEST_F(ConvPlanTest, AnInconsistentShapeIsAnErrorThatNamesIt) {
  ConvOp op = Pointwise();
  op.width.out = 5;
  const absl::Status status = Plan(op).status();
  EXPECT_TRUE(absl::IsInternal(status)) << status;
  EXPECT_ERROR(status, kPointwiseShape);
}

}  // namespace
}  // namespace gradwire::cuda
