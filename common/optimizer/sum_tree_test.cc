#include "common/optimizer/sum_tree.h"

#include <numeric>
#include <random>

#include "common/base/testing.h"
#include "common/job/shares.h"
#include "common/optimizer/kernels.h"
#include "common/plan/limits.h"

namespace gradwire {
namespace {

// The tree as its header defines it.
template <typename T>
T SumOfHalves(absl::Span<const T> terms) {
  if (terms.size() == 1) return terms[0];
  const size_t half = (terms.size() + 1) / 2;
  return SumOfHalves(terms.first(half)) + SumOfHalves(terms.subspan(half));
}

// Their sizes differ so much that almost any other order gives another sum.
template <typename T>
std::vector<T> RandomTerms(size_t count) {
  std::mt19937 random(count);
  std::vector<T> terms(count);
  for (T& term : terms) term = std::ldexp(std::normal_distribution<T>()(random), random() % 12);
  return terms;
}

std::vector<Share> SharesFor(uint32_t slices, uint32_t trainers) {
  wire::ClusterView view;
  view.set_slices(slices);
  for (uint32_t id = 0; id < trainers; ++id) view.add_trainers(id);
  return SharesOf(view);
}

TEST(SumTreeTest, AnyTrainersSharesAddUpToTheBitsOfTheWholeTree) {
  std::vector<uint32_t> counts(40);
  std::iota(counts.begin(), counts.end(), 1);
  counts.insert(counts.end(), {kMaxSlices - 1, kMaxSlices});
  for (const uint32_t slices : counts) {
    const std::vector<float> floats = RandomTerms<float>(slices);
    const std::vector<double> doubles = RandomTerms<double>(slices);
    for (uint32_t trainers = 1; trainers <= slices; trainers += 1 + trainers / 40) {
      std::vector<uint32_t> firsts;
      std::vector<float> float_sums;
      std::vector<double> double_sums;
      for (const Share& share : SharesFor(slices, trainers)) {
        const auto [first, count] = share.slices;
        firsts.push_back(first);
        float_sums.push_back(SumOfHalves(absl::MakeSpan(floats).subspan(first, count)));
        double_sums.push_back(SumOfHalves(absl::MakeSpan(doubles).subspan(first, count)));
      }
      const std::vector<Brackets> brackets = BracketsOf({0, slices}, firsts);
      std::vector<WeightedGradient> terms(firsts.size());
      for (size_t i = 0; i < firsts.size(); ++i) terms[i] = {&float_sums[i], 1, brackets[i]};
      float sum = 0;
      Merge(terms, 1, {&sum, 1});
      ASSERT_EQ(sum, SumOfHalves<float>(floats)) << slices << " slices, " << trainers;
      ASSERT_EQ(SumInBrackets(double_sums, brackets), SumOfHalves<double>(doubles));
    }
  }
}

TEST(SumTreeTest, TrainersGetEvenRunsAndAPowerOfTwoPushesOnceEach) {
  for (uint32_t slices = 1; slices <= 70; ++slices) {
    for (uint32_t trainers = 1; trainers <= slices; ++trainers) {
      const std::vector<Share> shares = SharesFor(slices, trainers);
      std::vector<uint32_t> loads(trainers);
      for (uint32_t next = 0; const Share& share : shares) {
        ASSERT_EQ(std::exchange(next, share.slices.end()), share.slices.first);
        loads[share.rank] += share.slices.count;
      }
      EXPECT_EQ(shares.back().slices.end(), slices);
      EXPECT_LE(std::ranges::max(loads) - std::ranges::min(loads), 1);
      EXPECT_TRUE(!std::has_single_bit(trainers) || shares.size() == trainers);
    }
  }
}

}  // namespace
}  // namespace gradwire
