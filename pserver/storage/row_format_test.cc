// Tables of bf16 rows. tests/simulation holds their bits to a sequential model.

#include <bit>
#include <cfloat>
#include <cmath>
#include <numeric>

#include "common/base/testing.h"
#include "pserver/storage/table.h"

namespace gradwire {
namespace {

// The distance between neighbouring bf16 values from 1 to 2.
constexpr float kUnit = 0x1p-7f;

v1::TableSpec Bf16Spec(uint32_t width, float constant) {
  v1::TableSpec spec;
  spec.set_width(width);
  spec.set_constant(constant);
  spec.set_type(v1::ROW_TYPE_BF16);
  return spec;
}

std::vector<uint64_t> FirstIds(size_t count) {
  std::vector<uint64_t> ids(count);
  std::iota(ids.begin(), ids.end(), 0);
  return ids;
}

std::vector<float> ValuesOf(const Table& table, const std::vector<uint64_t>& ids) {
  std::vector<float> values(ids.size() * table.spec().width());
  DiskReads reads;
  table.Read(ids, true, values.data(), reads);
  return values;
}

// Adds `change` to every value of these ids, as the table's `number`th update.
bool Add(Table& table, const std::vector<uint64_t>& ids, float change, uint64_t number = 1) {
  const std::vector<float> gradients(ids.size() * table.spec().width(), -change);
  return Must(table.Update({Sgd{}, 1}, number, {0, ids, gradients}, 1));
}

double MeanOf(const std::vector<float>& values) {
  return std::accumulate(values.begin(), values.end(), 0.0) / values.size();
}

TEST(Bf16RowsTest, ARowStartsWithWhatAReadGaveAndAZeroUpdateKeepsIt) {
  for (const uint32_t width : {1, 7, 64}) {
    v1::TableSpec spec = Bf16Spec(width, 0.3f);
    spec.set_uniform(0.1f);
    Table table(spec, BufferPool());
    spec.set_type(v1::ROW_TYPE_FLOAT32);
    const std::vector<uint64_t> ids = FirstIds(300);
    const std::vector<float> initial = ValuesOf(table, ids);
    EXPECT_THAT(initial, testing::Pointwise(testing::FloatNear(kUnit / 8),
                                            ValuesOf(Table(spec, BufferPool()), ids)));
    for (const float value : initial) ASSERT_EQ(std::bit_cast<uint32_t>(value) & 0xffff, 0);
    EXPECT_TRUE(Add(table, ids, 0));
    EXPECT_EQ(ValuesOf(table, ids), initial);
  }
}

TEST(Bf16RowsTest, RoundingGoesToANeighbourAndHasNoBias) {
  const std::vector<uint64_t> ids = FirstIds(4000);
  for (const float sign : {1, -1}) {
    for (const float fraction : {0x1p-10f, 0.25f, 0.5f, 0.875f}) {
      Table table(Bf16Spec(63, sign), BufferPool());
      EXPECT_TRUE(Add(table, ids, sign * fraction * kUnit));
      const std::vector<float> values = ValuesOf(table, ids);
      const double far = std::ranges::count(values, sign * (1 + kUnit));
      EXPECT_EQ(far + std::ranges::count(values, sign), values.size());
      const double deviation = std::sqrt(fraction * (1 - fraction) / values.size());
      EXPECT_NEAR(far / values.size(), fraction, 4 * deviation);
    }
  }
}

TEST(Bf16RowsTest, UpdatesFarBelowTheLastDigitAddUpAsIndependentDraws) {
  constexpr int kUpdates = 1024;
  constexpr double kChance = 1.0 / 32;
  Table table(Bf16Spec(16, 1), BufferPool());
  const std::vector<uint64_t> ids = FirstIds(256);
  for (int number = 1; number <= kUpdates; ++number)
    ASSERT_TRUE(Add(table, ids, kChance * kUnit, number));
  // Each value has gone up a binomial number of times.
  std::vector<float> rises = ValuesOf(table, ids);
  for (float& value : rises) value = (value - 1) / kUnit;
  const double mean = kUpdates * kChance, variance = mean * (1 - kChance);
  EXPECT_NEAR(MeanOf(rises), mean, 4 * std::sqrt(variance / rises.size()));
  for (float& value : rises) value = std::pow(value - mean, 2);
  EXPECT_NEAR(MeanOf(rises), variance, 4 * variance * std::sqrt(2.0 / rises.size()));
}

TEST(Bf16RowsTest, TheKeyTheUpdateTheIdAndTheColumnEachChangeTheBits) {
  constexpr size_t kWidth = 4096;
  const auto round = [](uint64_t key, uint64_t number, const std::vector<uint64_t>& ids) {
    v1::TableSpec spec = Bf16Spec(kWidth, 1);
    spec.set_key(key);
    Table table(spec, BufferPool());
    EXPECT_TRUE(Add(table, ids, kUnit / 2, number));
    return ValuesOf(table, {ids.back()});
  };
  const std::vector<float> row = round(1, 1, {1});
  EXPECT_EQ(round(1, 1, {5, 9, 1}), row);
  std::vector<float> shifted = row;
  std::rotate(shifted.begin(), shifted.begin() + 1, shifted.end());
  for (const auto& other : {round(2, 1, {1}), round(1, 2, {1}), round(1, 1, {2}), shifted}) {
    int same = 0;
    for (size_t i = 0; i < kWidth; ++i) same += row[i] == other[i];
    EXPECT_NEAR(same, kWidth / 2.0, 4 * std::sqrt(kWidth / 4.0));
  }
}

TEST(Bf16RowsTest, AValueThatRoundsToInfinityIsNoticed) {
  for (const float change : {FLT_MAX, -FLT_MAX, NAN}) {
    Table table(Bf16Spec(8, 0), BufferPool());
    EXPECT_FALSE(Add(table, {1}, change));
  }
}

TEST(Bf16RowsTest, APageIsRoundedToTheNearestButKeepsItsState) {
  v1::TableSpec spec = Bf16Spec(3, 0);
  spec.set_row_states(1);
  Table table(spec, BufferPool());
  RowPage page{{}, {7}, {0}, {1 + kUnit / 4, 1 + kUnit / 2, -1 - 3 * kUnit / 4, 0.1f}};
  page.header.set_bucket(BucketOf(7));
  page.header.set_last(UINT64_MAX);
  page.header.set_weights(true);
  page.header.set_training(true);
  ASSERT_OK(table.WritePage(page));
  DiskReads reads;
  EXPECT_THAT(table.ReadPage(page.header, reads).records,
              testing::ElementsAre(1, 1, -1 - kUnit, 0.1f));
}

}  // namespace
}  // namespace gradwire
