#include "common/optimizer/kernels.h"

#include <hwy/targets.h>

#include <cmath>
#include <random>

#include "common/base/testing.h"

namespace gradwire {
namespace {

std::vector<float> Noise(size_t size, uint32_t seed) {
  std::mt19937 random(seed);
  std::vector<float> values(size);
  for (float& value : values) value = std::normal_distribution<float>()(random);
  return values;
}

// Runs once for each instruction set that this processor has.
struct KernelsTest : testing::TestWithParam<int64_t> {
  void SetUp() override { hwy::SetSupportedTargetsForTest(GetParam()); }
  void TearDown() override { hwy::SetSupportedTargetsForTest(0); }
};

TEST_P(KernelsTest, SgdHasTheBitsOfTheScalarFormula) {
  for (const SgdRule rule : {SgdRule{0.1f}, SgdRule{0.1f, 0.9f}, SgdRule{0.1f, 0, false, 0.01f},
                             SgdRule{0.1f, 0.9f, true, 0.01f, 0.3f}}) {
    for (const size_t size : {1, 15, 16, 17, 103}) {
      const std::vector<float> a = Noise(size, 1), b = Noise(size, 2);
      std::vector<float> weights = Noise(size, 3), velocity = Noise(size, 4);
      std::vector<float> expected = weights, expected_velocity = velocity;
      for (size_t i = 0; i < size; ++i) {
        float change = (a[i] * 0.7f + b[i] * 0.2f) * rule.scale + rule.weight_decay * expected[i];
        if (rule.momentum != 0) {
          const float v = expected_velocity[i] = rule.momentum * expected_velocity[i] + change;
          change = rule.nesterov ? change + rule.momentum * v : v;
        }
        expected[i] -= rule.lr * change;
      }
      EXPECT_TRUE(ApplySgd(rule, {{a.data(), 0.7f}, {b.data(), 0.2f}},
                           {weights.data(), weights.data(), velocity.data(), size}));
      EXPECT_EQ(weights, expected);
      EXPECT_EQ(velocity, expected_velocity);
    }
  }
}

TEST_P(KernelsTest, SgdNoticesOneBadElementAnywhere) {
  for (const float bad : {NAN, INFINITY, -INFINITY}) {
    for (size_t i = 0; i < 35; ++i) {
      std::vector<float> gradient(35), weights(35);
      gradient[i] = bad;
      EXPECT_FALSE(
          ApplySgd({0.1f}, {{gradient.data(), 1}}, {weights.data(), weights.data(), nullptr, 35}));
    }
  }
}

TEST_P(KernelsTest, SumOfSquaresHasOneOrder) {
  const std::vector<float> a = Noise(1003, 1), b = Noise(1003, 2);
  double sums[16] = {}, expected = 0;
  for (size_t i = 0; i < a.size(); ++i) sums[i % 16] += std::pow(double{a[i] + b[i] * 0.3f}, 2);
  for (const double sum : sums) expected += sum;
  EXPECT_EQ(SumOfSquares({{a.data(), 1}, {b.data(), 0.3f}}, a.size()), expected);
}

INSTANTIATE_TEST_SUITE_P(Targets, KernelsTest,
                         testing::ValuesIn(hwy::SupportedAndGeneratedTargets()),
                         [](const auto& info) { return hwy::TargetName(info.param); });

}  // namespace
}  // namespace gradwire
