#include <hwy/targets.h>

#include <cmath>

#include "common/base/file.h"
#include "common/base/testing.h"
#include "common/base/thread_pool.h"
#include "common/tensor/buffer_pool.h"
#include "common/tensor/random_fill.h"
#include "common/tensor/safetensors.h"

namespace gradwire {
namespace {

TEST(ShapeTest, RefusesWhatWouldOverflow) {
  EXPECT_OK(ValidateShape({}));
  EXPECT_ERROR(ValidateShape({3, 0}), "size below 1");
  EXPECT_ERROR(ValidateShape({1LL << 32, 1LL << 32}), "more than 2^40");
}

TEST(HostMemoryTest, RefusesMoreThanTheMachineHas) {
  EXPECT_ERROR(AllocateHost(size_t{1} << 44), "cannot allocate");
}

TEST(BufferPoolTest, ReusesTheNewestBuffer) {
  BufferPool pool;
  Floats a = Must(pool.Take(100)), b = Must(pool.Take(100));
  const float* newest = b.get();
  a.reset();
  b.reset();
  EXPECT_EQ(Must(pool.Take(100)).get(), newest);
}

TEST(BufferPoolTest, LiveBuffersNeverOverlapAndOutliveThePool) {
  std::vector<Floats> buffers(200);
  const auto size = [](size_t i) { return 1 + i % 5 * 30'000; };
  {
    BufferPool pool;
    ThreadPool(3).ParallelFor(buffers.size(), [&](size_t i) {
      Must(pool.Take(size(i)));
      buffers[i] = Must(pool.Take(size(i)));
      buffers[i][0] = buffers[i][size(i) - 1] = i;
    });
  }
  for (size_t i = 0; i < buffers.size(); ++i) {
    EXPECT_EQ(buffers[i][0] + buffers[i][size(i) - 1], 2 * i);
  }
}

TEST(RandomFillTest, IsUniformAndUncorrelated) {
  std::vector<float> values(100'000);
  FillUniform(7, 2, absl::MakeSpan(values));
  double sum = 0, squares = 0, products = 0;
  for (size_t i = 1; i < values.size(); ++i) {
    ASSERT_TRUE(values[i] >= -2 && values[i] < 2);
    sum += values[i];
    squares += values[i] * values[i];
    products += values[i] * values[i - 1];
  }
  // Each bound is over four standard errors.
  EXPECT_NEAR(sum / values.size(), 0, 0.02);
  EXPECT_NEAR(squares / values.size(), 4.0 / 3, 0.02);
  EXPECT_NEAR(products / values.size(), 0, 0.02);
}

TEST(RandomFillTest, DependsOnNeitherLengthNorInstructionSet) {
  std::vector<float> expected(64);
  FillUniform(7, 0.3f, absl::MakeSpan(expected));
  expected.resize(39);
  for (const int64_t target : hwy::SupportedAndGeneratedTargets()) {
    hwy::SetSupportedTargetsForTest(target);
    std::vector<float> values(39);
    AddUniform(7, 0.3f, absl::MakeSpan(values));
    EXPECT_EQ(values, expected) << hwy::TargetName(target);
  }
  hwy::SetSupportedTargetsForTest(0);
}

TEST(RandomFillTest, GivesARowAmongManyWhatItGivesItAlone) {
  const std::vector<uint64_t> keys = {7, 0, UINT64_MAX};
  for (const size_t width : {1, 16, 39}) {
    std::vector<float> values(keys.size() * width, 2), expected = values;
    for (size_t i = 0; i < keys.size(); ++i)
      AddUniform(keys[i], 0.3f, {&expected[i * width], width});
    AddUniformToRows(keys, 0.3f, absl::MakeSpan(values));
    EXPECT_EQ(values, expected);
  }
}

TEST(SafetensorsTest, RoundTripsAndSurvivesAnyDamage) {
  const std::string path = TempPath("model.safetensors");
  const std::vector<float> w = {1, 2, 3, 4, 5, 6}, b = {-1};
  ASSERT_OK(WriteSafetensors(path, {{"w", {{2, 3}, w}}, {"b", {{}, b}}}));
  const auto tensors = Must(ReadSafetensors(path)).tensors;
  EXPECT_EQ(tensors.at("w").shape, Shape({2, 3}));
  EXPECT_EQ(tensors.at("w").values, w);
  EXPECT_EQ(tensors.at("b").values, b);

  const std::string bytes = Must(ReadFile(path));
  const auto read = [&](const std::string& damaged) {
    EXPECT_OK(WriteAll(Must(CreateFile(path)).get(), damaged, path));
    return ReadSafetensors(path).status();
  };
  for (size_t i = 0; i < bytes.size(); ++i) {
    EXPECT_ERROR(read(bytes.substr(0, i)), path);
    std::string changed = bytes;
    changed[i] = '9';
    if (const absl::Status status = read(changed); !status.ok()) {
      EXPECT_ERROR(status, path);
    }
  }
}

}  // namespace
}  // namespace gradwire
