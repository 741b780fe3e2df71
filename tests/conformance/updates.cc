#include "tests/conformance/updates.h"

#include <cmath>

#include "common/base/testing.h"
#include "common/optimizer/host_updater.h"
#include "common/tensor/random_fill.h"

namespace gradwire {
namespace {

// The blocks of one tensor. Some begin or end between two vectors, and one is longer than a GPU's
// block of threads takes.
constexpr size_t kCuts[] = {0, 5, 12, 1036, 71'039};
constexpr size_t kSize = 71'039;

struct Trained {
  bool operator==(const Trained&) const = default;

  std::vector<float> values;
  std::vector<double> squares;
  std::optional<size_t> spoiled;
};

// Three updates, and then one whose gradient is not finite in the third block.
Trained Train(Updater& updater, const UpdateRule* rule) {
  // The gradient, the weights and the two states.
  Floats arrays[4];
  for (Floats& array : arrays) array = Must(updater.AllocateZeros(kSize));
  const auto fill = [&](float* array, uint64_t key, float twentieth) {
    EXPECT_OK(updater.Write(array, kSize, [&](float* values) {
      FillUniform(key, 1, {values, kSize});
      values[20] = twentieth;
    }));
  };
  fill(arrays[1].get(), 9, 1);
  std::vector<Updater::Block> blocks;
  for (size_t i = 0; i + 1 < std::size(kCuts); ++i) {
    const auto at = [&](size_t array) { return arrays[array].get() + kCuts[i]; };
    blocks.push_back({rule, {at(0), 0.7}, {at(1), at(1), {}, kCuts[i + 1] - kCuts[i]}});
    for (size_t slot = 0; rule != nullptr && slot < rule->slots(); ++slot)
      blocks.back().buffers.slots[slot] = at(2 + slot);
  }
  Trained trained;
  for (int step = 0; step < 3; ++step) {
    fill(arrays[0].get(), step, 0);
    trained.squares = Must(updater.SumsOfSquares(blocks));
    EXPECT_EQ(Must(updater.Apply(blocks)), std::nullopt);
  }
  for (const Floats& array : arrays) {
    const absl::Span<const float> values = Must(updater.Read(array.get(), kSize));
    trained.values.insert(trained.values.end(), values.begin(), values.end());
  }
  fill(arrays[0].get(), 0, NAN);
  trained.spoiled = Must(updater.Apply(blocks));
  return trained;
}

}  // namespace

void ExpectTheHostsUpdates(Backend& backend) {
  const UpdateRule rules[] = {
      {Sgd{}, 0.1},          {Sgd{0.9}, 0.1, 0.01, 0.3},
      {Sgd{0.9, true}, 0.1}, {Adam{0.1, 0.999, 0.001, 0.3, 1e-8, 0.99}, 0.01, 0.02},
      {Adagrad{1e-10}, 0.1}, {Ftrl{1, 0.4, 0.2}, 0.5}};
  for (const UpdateRule& rule : rules) {
    SCOPED_TRACE(&rule - rules);
    const Trained expected = Train(*NewHostUpdater(1), &rule);
    EXPECT_EQ(expected.spoiled, 2);
    EXPECT_TRUE(Train(*backend.NewUpdater(1), &rule) == expected);
  }
  EXPECT_TRUE(Train(*backend.NewUpdater(1), nullptr) == Train(*NewHostUpdater(1), nullptr));
}

}  // namespace gradwire
