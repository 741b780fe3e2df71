// What a step costs a GPU, by the emulator's counts.

#include "common/base/testing.h"
#include "tests/cuda/emulator.h"
#include "trainer/backend/cuda/plugin.h"
#include "trainer/executor/executor.h"
#include "trainer/models/models.h"

namespace gradwire::emulator {
namespace {

constexpr int64_t kRows = 64;

// A step of a local job with momentum, after its first. Nothing is computed.
Observations CountStep(const std::string& model, DType precision) {
  settings() = {.memory = size_t{24} << 30, .dry = true};
  absl::StatusOr<OpenedDevice> opened;
  GradwireOpenCuda({}, &opened);
  const auto backend = Must(std::move(opened)).backend;
  Notes notes;
  const auto executor = Must(
      Executor::Create(Must(LoadModel(model, {}, notes)).program, *backend,
                       {.max_rows = kRows, .precision = precision, .updates_on_device = true}));
  Batch batch = Must(executor->NewBatch());
  batch.step = {.rows = kRows, .global_rows = kRows};

  const auto updater = backend->NewUpdater(1);
  const UpdateRule rule{Sgd{.momentum = 0.9}, 0.1};
  std::vector<Floats> velocities(executor->program().parameters_size());
  for (int step = 0; step < 2; ++step) {
    executor->Preload(batch);
    observations() = {};
    std::vector<Updater::Block> blocks;
    EXPECT_OK(executor->Forward(batch, Executor::kTrain));
    EXPECT_OK(executor->Backward([&](int index, const float* gradient, size_t size) {
      if (!velocities[index]) velocities[index] = Must(updater->AllocateZeros(size));
      float* weights = executor->parameter_on_device(index);
      blocks.push_back({&rule, {gradient, 1}, {weights, weights, {velocities[index].get()}, size}});
    }));
    EXPECT_EQ(blocks.size(), velocities.size());
    EXPECT_OK(updater->Apply(blocks));
  }
  std::cout << model << ": " << observations().launches << " launches, "
            << observations().kernel_bytes / 1e9 << " GB\n";
  return observations();
}

TEST(BudgetTest, SeResNeXtInFloat32) {
  const Observations step = CountStep("se_resnext50", DType::kFloat32);
  EXPECT_LE(step.launches, 600);
  EXPECT_LE(step.kernel_bytes, 40e9);
  // Every batch normalization must at least read and write its images, in both passes.
  EXPECT_GE(step.kernel_bytes, 4 * 14e6 * kRows * sizeof(float));
}

TEST(BudgetTest, SeResNeXtInBf16) {
  const Observations step = CountStep("se_resnext50", DType::kBFloat16);
  EXPECT_LE(step.launches, 600);
  EXPECT_LE(step.kernel_bytes, 20e9);
}

TEST(BudgetTest, ALocalStepLeavesItsWeightsAndGradientsOnTheDevice) {
  const Observations step = CountStep("wide_mlp", DType::kFloat32);
  // Of its 301 MB of weights, only the list of the blocks to update travels.
  EXPECT_LT(step.copied_bytes, 1e6);
  // For the loss, and for whether the new weights are finite.
  EXPECT_EQ(step.host_waits, 2);
  EXPECT_EQ(step.device_wide_waits, 0);
}

}  // namespace
}  // namespace gradwire::emulator
