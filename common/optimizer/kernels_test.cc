#include "common/optimizer/kernels.h"

#include <hwy/targets.h>

#include <algorithm>
#include <cmath>
#include <numeric>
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

const UpdateRule kRules[] = {{Sgd{}, 0.1f},
                             {Sgd{0.9f}, 0.1f},
                             {Sgd{}, 0.1f, 0.01f},
                             {Sgd{0.9f, true}, 0.1f, 0.01f, 0.3f},
                             {Adam{0.1f, 0.999f, 0.001f, 0.3f, 1e-8f}, 0.1f, 0.01f},
                             {Adam{0.1f, 0.999f, 0.001f, 0.3f, 1e-8f, 0.99f}, 0.1f, 0, 0.3f},
                             {Adagrad{1e-10f}, 0.1f, 0.01f},
                             {Ftrl{0.5f, 0.2f, 0.1f}, 0.1f}};

void UpdateOne(const UpdateRule& rule, float merged, float& weight, float& first, float& second) {
  float change = merged * rule.scale + rule.weight_decay * weight;
  if (const auto* ftrl = std::get_if<Ftrl>(&rule.kind)) {
    if (first == 0) second = -ftrl->beta * weight;
    const float old_root = std::sqrt(first), root = std::sqrt(first += change * change);
    second = second + rule.lr * change - (root - old_root) * weight;
    weight = (std::clamp(second, -ftrl->l1, ftrl->l1) - second) / (root + (ftrl->beta + ftrl->l2));
    return;
  }
  if (const auto* adam = std::get_if<Adam>(&rule.kind)) {
    first += adam->mean_gain * (change - first);
    second = adam->square_keep * second + adam->square_gain * (change * change);
    weight *= adam->shrink;
    change = first / (std::sqrt(second) / adam->root_correction + adam->eps);
  } else if (const auto* adagrad = std::get_if<Adagrad>(&rule.kind)) {
    first += change * change;
    change /= std::sqrt(first) + adagrad->eps;
  } else if (const Sgd sgd = std::get<Sgd>(rule.kind); sgd.momentum != 0) {
    first = sgd.momentum * first + change;
    change = sgd.nesterov ? change + sgd.momentum * first : first;
  }
  weight -= rule.lr * change;
}

TEST_P(KernelsTest, UpdatesHaveTheBitsOfTheScalarFormulas) {
  for (const UpdateRule& rule : kRules) {
    for (const size_t size : {1, 15, 16, 17, 103}) {
      std::vector<std::vector<float>> state = {Noise(size, 0), std::vector<float>(size),
                                               std::vector<float>(size)};
      auto expected = state;
      for (const int step : {1, 2, 3}) {
        const std::vector<float> a = Noise(size, step), b = Noise(size, 10 + step);
        for (size_t i = 0; i < size; ++i) {
          UpdateOne(rule, a[i] * 0.7f + b[i] * 0.2f, expected[0][i], expected[1][i],
                    expected[2][i]);
        }
        EXPECT_TRUE(ApplyUpdate(
            rule, {{a.data(), 0.7f}, {b.data(), 0.2f}},
            {state[0].data(), state[0].data(), {state[1].data(), state[2].data()}, size}));
        EXPECT_EQ(state, expected);
      }
    }
  }
}

TEST_P(KernelsTest, RowsHaveTheBitsOfTheScalarFormulas) {
  for (const UpdateRule& rule : kRules) {
    for (const size_t width : {1, 4, 16, 29}) {
      std::vector<float> row = Noise(width, 0);
      row.resize(3 * width);
      std::vector<float> expected = row;
      for (const int step : {1, 2}) {
        const std::vector<float> gradients = Noise(2 * width, step);
        for (size_t i = 0; i < width; ++i) {
          UpdateOne(rule, gradients[width + i] * 0.5f, expected[i], expected[width + i],
                    expected[2 * width + i]);
        }
        EXPECT_TRUE(ApplyToRows(rule, {gradients.data(), 0.5f}, {nullptr, row.data()}, width));
        EXPECT_EQ(row, expected);
      }
    }
  }
}

TEST_P(KernelsTest, RowwiseAdagradHasTheBitsOfTheScalarFormula) {
  const UpdateRule rule{RowwiseAdagrad{1e-3f}, 0.1f, 0.01f, 0.3f};
  for (const size_t width : {1, 4, 8, 16, 29, 36, 64}) {
    std::vector<float> row = Noise(width, 0);
    row.push_back(0);
    std::vector<float> expected = row;
    for (const int step : {1, 2, 3}) {
      const std::vector<float> given = Noise(width, step);
      std::vector<float> gradient(width), parts(16);
      for (size_t i = 0; i < width; ++i) {
        gradient[i] = given[i] * 0.5f * rule.scale + rule.weight_decay * expected[i];
        parts[i % 16] += gradient[i] * gradient[i];
      }
      const float sum = expected[width] +=
          std::accumulate(parts.begin(), parts.end(), 0.0f) / width;
      for (size_t i = 0; i < width; ++i)
        expected[i] -= rule.lr * (gradient[i] / (std::sqrt(sum) + 1e-3f));
      EXPECT_TRUE(ApplyToRows(rule, {given.data(), 0.5f}, {row.data()}, width));
      EXPECT_EQ(row, expected);
    }
    // Only the sum overflows, which would freeze the row for good.
    const std::vector<float> huge(width, 1e30f);
    EXPECT_FALSE(ApplyToRows(rule, {huge.data(), 1}, {row.data()}, width));
  }
}

TEST_P(KernelsTest, UpdatesNoticeOneBadElementAnywhere) {
  for (const UpdateRule& rule : kRules) {
    // The square of the last one overflows, which would freeze its weight for good.
    for (const float bad : {NAN, INFINITY, -INFINITY, rule.kind.index() == 0 ? NAN : 1e30f}) {
      for (size_t i = 0; i < 35; ++i) {
        std::vector<float> gradient(35), weights(35), first(35), second(35);
        gradient[i] = bad;
        EXPECT_FALSE(
            ApplyUpdate(rule, {{gradient.data(), 1}},
                        {weights.data(), weights.data(), {first.data(), second.data()}, 35}));
      }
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

TEST_P(KernelsTest, QuickSumOfSquaresKeepsFiveDigits) {
  for (const size_t size : {0, 1, 7, 4096, 1000003}) {
    const std::vector<float> values = Noise(size, 1);
    double expected = 0;
    for (const double x : values) expected += x * x;
    EXPECT_NEAR(QuickSumOfSquares(values), expected, 1e-5 * expected) << size;
  }
}

INSTANTIATE_TEST_SUITE_P(Targets, KernelsTest,
                         testing::ValuesIn(hwy::SupportedAndGeneratedTargets()),
                         [](const auto& info) { return hwy::TargetName(info.param); });

}  // namespace
}  // namespace gradwire
