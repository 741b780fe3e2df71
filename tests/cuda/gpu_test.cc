// The conformance suite on a real GPU. Without one it is skipped, unless GRADWIRE_TEST_PLUGIN names
// the plugin to test, as the GPU check does.

#include <cstdlib>

#include "common/base/testing.h"
#include "tests/conformance/suite.h"
#include "trainer/backend/cuda/plugin.h"

namespace gradwire {
namespace {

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

TEST_F(GpuTest, MatchesTheReference) { ExpectConformance(*Must(Open({})).backend); }

TEST_F(GpuTest, GivesTheSameBitsEveryTime) {
  std::vector<Probe::Tensors> runs;
  for (int run = 0; run < 3; ++run) {
    const OpenedDevice device = Must(Open({}));
    Probe probe(LargeProgram(), *device.backend);
    probe.Choose(Probe::kMaxRows);
    runs.push_back(probe.Train());
  }
  EXPECT_TRUE(runs[0] == runs[1] && runs[0] == runs[2]);
}

TEST_F(GpuTest, TheFastFlagsStayClose) {
  // TF32 keeps 10 bits of each factor.
  const OpenedDevice device = Must(Open({.deterministic = false, .tf32 = true}));
  ExpectConformance(LargeProgram(), Loss::kMse, *device.backend, 1e-2);
}

TEST_F(GpuTest, RunningOutOfMemoryIsAnErrorThatItSurvives) {
  const OpenedDevice whole = Must(Open({})), capped = Must(Open({.memory_fraction = 1e-4}));
  EXPECT_ERROR(whole.backend->Allocate(size_t{1} << 40), "is out of memory");
  EXPECT_ERROR(capped.backend->Allocate(size_t{1} << 26), "--gpu_memory_fraction allows");
  ExpectConformance(LargeProgram(), Loss::kMse, *whole.backend, 1e-5);
}

}  // namespace
}  // namespace gradwire
