// The CUDA back end's own code, on the emulator.

#include "tests/cuda/emulator.h"

#include <gtest/gtest-spi.h>

#include <random>

#include "common/base/testing.h"
#include "tests/conformance/suite.h"
#include "tests/conformance/updates.h"
#include "trainer/backend/cuda/launch.h"
#include "trainer/backend/cuda/plugin.h"
#include "trainer/backend/reference/reference_backend.h"
#include "trainer/models/builder.h"

namespace gradwire::emulator {
namespace {

std::unique_ptr<Backend> Open(const Settings& wanted = {}, const CudaOptions& options = {}) {
  settings() = wanted;
  absl::StatusOr<OpenedDevice> device;
  GradwireOpenCuda(options, &device);
  observations() = {};
  return Must(std::move(device)).backend;
}

TEST(EmulatorTest, TheHostCannotTouchDeviceMemory) {
  const auto backend = Open();
  const Floats memory = Must(backend->Allocate(1));
  EXPECT_DEATH(*static_cast<volatile float*>(memory.get()) = 1, "");
}

TEST(CudaTest, MatchesTheReferenceWhenStreamsRunLate) {
  ExpectConformance(*Open());
  EXPECT_FALSE(observations().tf32 || observations().inexact_algorithm);
}

TEST(CudaTest, MatchesItWhenCudnnRefusesEveryConvolution) {
  testing::internal::CaptureStderr();
  ExpectConformance(*Open({.no_convolution_algorithms = true}));
  EXPECT_THAT(
      testing::internal::GetCapturedStderr(),
      testing::HasSubstr(
          "a slow kernel computes the weight gradient of a convolution from [2, 1, 28, 28]"));
}

TEST(CudaTest, MatchesItWhenTheyRunEarly) {
  for (uint32_t seed = 0; seed < 100 && !HasFailure(); ++seed) {
    SCOPED_TRACE(seed);
    ExpectConformance(SuiteProgram(seed), Loss::kMse, *Open({.restless = seed}), kTolerance);
  }
}

TEST(CudaTest, EachKernelConformsInFloat32) { ExpectEachKernelConforms(*Open(), DType::kFloat32); }

TEST(CudaTest, EachKernelConformsInBf16) { ExpectEachKernelConforms(*Open(), DType::kBFloat16); }

TEST(CudaTest, UpdatesGiveTheHostsBits) { ExpectTheHostsUpdates(*Open()); }

TEST(CudaTest, ADivisorDividesExactly) {
  std::mt19937_64 random(1);
  const auto any_size = [&]() -> int64_t { return random() >> (1 + random() % 63); };
  for (int i = 0; i < 100'000; ++i) {
    const int64_t by = std::max<int64_t>(1, any_size()), multiple = any_size() / by * by;
    for (const int64_t number :
         {any_size(), multiple, std::max<int64_t>(0, multiple - 1), INT64_MAX})
      ASSERT_EQ(number / cuda::Divisor(by), number / by) << number << " / " << by;
  }
}

// Its gradient also comes down in several pieces.
TEST(CudaTest, ThreadsShareATensorThatIsLargerThanTheGrid) {
  ProgramBuilder model("wide");
  const int64_t width = cuda::Each<cuda::Dropout>::kMaxBlocks * cuda::kThreads / 2 + 3;
  v1::Node product;
  product.mutable_binary()->set_function(v1::Binary::MUL);
  const v1::Program program = Must(model.Build(model.Apply(
      product, {model.Input("x", {width}).name, model.Parameter("w", {width}, 1).name})));
  const auto backend = Open(), reference = NewReferenceBackend();
  Probe actual(program, *backend), expected(program, *reference);
  actual.Choose(3);
  expected.Choose(3);
  EXPECT_TRUE(actual.Predict() == expected.Predict());
  EXPECT_TRUE(actual.Train()[0] == expected.Train()[0]);
}

v1::Program SmallCnn() {
  ProgramBuilder model("cnn");
  auto x = model.Conv("conv", model.Input("x", {2, 5, 5}), {.channels = 3, .kernel = 3});
  x = model.Flatten(model.Relu(model.BatchNorm("bn", x)));
  return Must(model.Build(model.Linear("fc", x, 4)));
}

// Three steps of SGD with a second trainer that has the same samples. Returns the last
// contributions.
Probe::Tensors Train(Backend& backend) {
  const auto twice = [](absl::Span<double> sums) {
    for (double& sum : sums) sum *= 2;
    return absl::OkStatus();
  };
  Probe probe(SmallCnn(), backend, {.loss = Loss::kCrossEntropy, .all_reduce = twice});
  Probe::Tensors given;
  for (int step = 0; step < 3; ++step) {
    probe.Choose(step, 4, 8);
    given = probe.Train();
    for (size_t p = 0; p + 1 < given.size(); ++p) {
      for (size_t i = 0; i < given[p].size(); ++i) probe.parameter(p)[i] -= 0.1f * given[p][i];
    }
  }
  return given;
}

TEST(CudaTest, TrainingNeedsEveryWait) {
  const Probe::Tensors expected = Train(*NewReferenceBackend());
  ExpectClose(Train(*Open()), expected, 1e-5);
  for (const Settings& fault :
       {Settings{.drop_waits_by = kKernels}, Settings{.drop_waits_by = kDownloads},
        Settings{.drop_host_waits_for = kKernels}, Settings{.drop_host_waits_for = kDownloads}}) {
    testing::TestPartResultArray failures;
    {
      const testing::ScopedFakeTestPartResultReporter catcher(&failures);
      ExpectClose(Train(*Open(fault)), expected, 1e-5);
    }
    EXPECT_GT(failures.size(), 0);
  }
}

TEST(CudaTest, AStepPlansNothingAndNeverWaitsForTheWholeDevice) {
  const auto backend = Open();
  Probe probe(SmallCnn(), *backend);
  probe.Train();
  EXPECT_GT(observations().heuristics, 0);
  observations() = {};
  probe.Train();
  EXPECT_EQ(observations().heuristics, 0);
  EXPECT_EQ(observations().device_wide_waits, 0);
  // The last layer's gradient was handed over while the first layer's was still to come.
  EXPECT_GT(observations().most_kernels_behind_a_callback, 5u);
}

TEST(CudaTest, TheFlagsReachTheLibraries) {
  Train(*Open({}, {.deterministic = false}));
  EXPECT_TRUE(observations().inexact_algorithm && !observations().tf32);
  Train(*Open({}, {.tf32 = true}));
  EXPECT_TRUE(!observations().inexact_algorithm && observations().tf32);
}

TEST(CudaTest, AfterAFailedLaunchNoGradientIsHandedOver) {
  const auto backend = Open();
  const auto executor = Must(Executor::Create(SmallCnn(), *backend, {}));
  Batch batch = Must(executor->NewBatch());
  batch.step = {.rows = 1, .global_rows = 1};
  executor->AllParametersChanged();
  ASSERT_OK(executor->Forward(batch, Executor::kTrain));
  settings().failing_launch = observations().launches + 1;
  // The running statistics and the last layer's gradients, from parameter 4 on, need no launch.
  EXPECT_ERROR(executor->Backward([](int index, const float*, size_t) { EXPECT_GE(index, 4); }),
               "cuda:0 (emulated GPU, 4.3 GB): Launch: unspecified launch failure");
}

}  // namespace
}  // namespace gradwire::emulator
