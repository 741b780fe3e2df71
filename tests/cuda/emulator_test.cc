// The CUDA back end's own code, on the emulator.

#include "tests/cuda/emulator.h"

#include <gtest/gtest-spi.h>

#include <cstring>

#include "common/base/testing.h"
#include "common/tensor/random_fill.h"
#include "tests/conformance/random_program.h"
#include "tests/conformance/suite.h"
#include "trainer/backend/cuda/launch.h"
#include "trainer/backend/cuda/plugin.h"
#include "trainer/backend/reference/reference_backend.h"
#include "trainer/models/builder.h"
#include "trainer/ops/compile.h"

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
    ExpectConformance(RandomProgram(seed), Loss::kMse, *Open({.restless = seed}), 1e-5);
  }
}

// Runs a graph with every buffer and scratch in an allocation of its own and of its exact size,
// where ASan sees an overrun that an arena would hide. Returns the output.
std::vector<float> RunApart(const Graph& graph, Backend& backend) {
  std::vector<Floats> host, device;
  for (const Graph::Buffer& buffer : graph.buffers) {
    // Zeros are valid as ids and labels.
    const Floats& values = host.emplace_back(Must(backend.AllocateStaging(buffer.size)));
    if (buffer.kind == buffer.kParameter) std::fill_n(values.get(), buffer.size, 0.5f);
    if (buffer.kind == buffer.kInput && buffer.index == 0)
      FillUniform(1, 1, {values.get(), size_t(buffer.size)});
    if (!buffer.words.empty())
      std::memcpy(values.get(), buffer.words.data(), buffer.size * sizeof(float));
  }
  for (const Graph::IdInstruction& instruction : graph.id_instructions) {
    std::vector<const void*> inputs;
    inputs.reserve(instruction.inputs.size());
    for (const int input : instruction.inputs) inputs.push_back(host[input].get());
    EXPECT_FALSE(RunIdOp(instruction.op, inputs, host[instruction.output].get()));
  }
  for (size_t i = 0; i < host.size(); ++i) {
    device.push_back(Must(backend.Allocate(graph.buffers[i].size)));
    if (graph.buffers[i].size > 0)
      backend.Upload(device[i].get(), host[i].get(), graph.buffers[i].size);
  }
  for (const Graph::Instruction& instruction : graph.instructions) {
    const auto kernel = Must(backend.Prepare(instruction.op));
    if (std::holds_alternative<MaxPoolOp>(instruction.op) && instruction.outputs.size() == 2) {
      device[instruction.outputs[1]] = Must(backend.Allocate(kernel->needs().saved));
    }
    const Floats scratch = Must(backend.Allocate(kernel->needs().scratch));
    KernelArgs args{.scratch = scratch.get(), .step = {1, 0, 3, 3}};
    for (const int input : instruction.inputs) args.inputs.push_back(device[input].get());
    for (const int output : instruction.outputs) args.outputs.push_back(device[output].get());
    kernel->Run(args);
    EXPECT_OK(backend.Wait());
  }
  const int64_t size = graph.buffers[graph.output].size;
  backend.Download(host[graph.output].get(), device[graph.output].get(), size);
  EXPECT_OK(backend.Wait());
  return {host[graph.output].get(), host[graph.output].get() + size};
}

TEST(CudaTest, EachKernelStaysWithinItsBuffers) {
  const auto backend = Open(), reference = NewReferenceBackend();
  for (uint32_t seed = 0; seed <= kPrograms && !HasFailure(); ++seed) {
    SCOPED_TRACE(seed);
    const v1::Program program = seed < kPrograms ? RandomProgram(seed) : LargeProgram();
    const Graph graph = Must(Compile(program, {3, true}, LossFor(seed, program)));
    ExpectClose({RunApart(graph, *backend)}, {RunApart(graph, *reference)}, 1e-5);
  }
}

TEST(CudaTest, ThreadsShareATensorThatIsLargerThanTheGrid) {
  ProgramBuilder model("wide");
  const int64_t width = cuda::Geometry::kMaxBlocks * cuda::Geometry::kThreads / 2 + 3;
  const auto x = model.Apply(
      [] {
        v1::Node node;
        node.mutable_binary()->set_function(v1::Binary::MUL);
        return node;
      }(),
      {model.Input("x", {width}).name, model.Parameter("w", {width}, 1).name});
  const Graph graph = Must(Compile(Must(model.Build(x)), {3}));
  EXPECT_TRUE(RunApart(graph, *Open()) == RunApart(graph, *NewReferenceBackend()));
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
  executor->ParametersChanged();
  ASSERT_OK(executor->Forward(batch, Executor::kTrain));
  settings().failing_launch = observations().launches + 1;
  // The running statistics and the last layer's gradients, from parameter 4 on, need no launch.
  EXPECT_ERROR(executor->Backward([](int index, const float*) { EXPECT_GE(index, 4); }),
               "cuda:0 (emulated GPU, 4.3 GB): Launch: unspecified launch failure");
}

}  // namespace
}  // namespace gradwire::emulator
