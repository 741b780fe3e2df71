// The conformance suite on a real GPU. Without one it is skipped, unless GRADWIRE_TEST_PLUGIN names
// the plugin to test, as the GPU check does. GRADWIRE_TEST_PROGRAMS cuts the suite to so many
// programs.

#include <cstdlib>

#include "common/base/testing.h"
#include "tests/conformance/suite.h"
#include "tests/conformance/updates.h"
#include "trainer/backend/cuda/plugin.h"
#include "trainer/models/builder.h"

namespace gradwire {
namespace {

uint32_t Programs() {
  const char* given = std::getenv("GRADWIRE_TEST_PROGRAMS");
  return given == nullptr ? kPrograms : std::atoi(given);
}

// Wide enough for tensor cores, with groups, input gradients and a matrix product.
v1::Program WideProgram() {
  ProgramBuilder model("wide");
  auto x = model.Conv("first", model.Input("x", {32, 8, 8}),
                      {.channels = 64, .kernel = 1, .bias = false});
  x = model.Sigmoid(model.BatchNorm("bn", model.Conv("grouped", x, {64, 3, 1, 1, false, 16})));
  x = model.Conv("dense", x, {32, 3, 2, 1});
  return Must(model.Build(model.Linear("fc", model.Flatten(x), 32)));
}

struct GpuTest : testing::Test {
  static absl::StatusOr<OpenedDevice> Open(const CudaOptions& options) {
    const char* named = std::getenv("GRADWIRE_TEST_PLUGIN");
    return OpenCudaPlugin(named != nullptr ? named : "trainer/backend/cuda/libgradwire_cuda.so",
                          options);
  }

  void SetUp() override {
    const absl::Status status = Open({}).status();
    // The plugin must load even so.
    if (std::getenv("GRADWIRE_TEST_PLUGIN") == nullptr && absl::IsFailedPrecondition(status)) {
      GTEST_SKIP() << "it needs a GPU: " << status.message();
    }
    ASSERT_OK(status);
  }
};

TEST_F(GpuTest, MatchesTheReference) { ExpectConformance(*Must(Open({})).backend, Programs()); }

TEST_F(GpuTest, EachKernelConforms) {
  const OpenedDevice device = Must(Open({}));
  for (const DType precision : {DType::kFloat32, DType::kBFloat16}) {
    SCOPED_TRACE(precision == DType::kFloat32 ? "float32" : "bf16");
    ExpectEachKernelConforms(*device.backend, precision, Programs());
    ExpectEachKernelConforms(WideProgram(), Loss::kMse, *device.backend, precision);
  }
}

TEST_F(GpuTest, UpdatesGiveTheHostsBits) { ExpectTheHostsUpdates(*Must(Open({})).backend); }

TEST_F(GpuTest, GivesTheSameBitsEveryTime) {
  for (const auto& [precision, tf32] :
       {std::pair(DType::kFloat32, false), {DType::kFloat32, true}, {DType::kBFloat16, false}}) {
    std::vector<Probe::Tensors> runs;
    for (int run = 0; run < 3; ++run) {
      const OpenedDevice device = Must(Open({.tf32 = tf32}));
      Probe probe(WideProgram(), *device.backend, {.loss = Loss::kMse, .precision = precision});
      probe.Choose(Probe::kMaxRows);
      runs.push_back(probe.Train());
    }
    EXPECT_TRUE(runs[0] == runs[1] && runs[0] == runs[2]);
  }
}

TEST_F(GpuTest, TheFastFlagsStayClose) {
  // TF32 keeps 10 bits after the point of each of two factors, and may cut the rest off.
  const OpenedDevice device = Must(Open({.deterministic = false, .tf32 = true}));
  ExpectEachKernelConforms(WideProgram(), Loss::kMse, *device.backend, DType::kFloat32,
                           2 * 0x1p-10);
}

TEST_F(GpuTest, RunningOutOfMemoryIsAnErrorThatItSurvives) {
  const OpenedDevice whole = Must(Open({})), capped = Must(Open({.memory_fraction = 1e-4}));
  EXPECT_ERROR(whole.backend->Allocate(size_t{1} << 40), "is out of memory");
  EXPECT_ERROR(capped.backend->Allocate(size_t{1} << 26), "--gpu_memory_fraction allows");
  ExpectConformance(LargeProgram(), Loss::kMse, *whole.backend, 1e-5);
}

}  // namespace
}  // namespace gradwire
