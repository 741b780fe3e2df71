#include "trainer/data/batches.h"

#include <algorithm>
#include <bit>
#include <utility>

#include "common/base/random.h"

namespace gradwire {
namespace {

// A permutation of [0, size) that needs no table: a Feistel network over the next even power of
// two, applied until the result is in range.
uint64_t Permute(uint64_t key, uint64_t size, uint64_t position) {
  constexpr int kRounds = 8;
  const int half_bits = (std::bit_width(size) + 1) / 2;
  const uint64_t mask = (uint64_t{1} << half_bits) - 1;
  do {
    uint64_t left = position >> half_bits, right = position & mask;
    for (int round = 0; round < kRounds; ++round) {
      left = std::exchange(right, left ^ (RandomAt(RandomAt(key, round), right) & mask));
    }
    position = left << half_bits | right;
  } while (position >= size);
  return position;
}

}  // namespace

int64_t BatchOrder::SizeOf(int64_t step) const {
  return std::min(batch_size, rows - (step - 1) % steps_per_epoch() * batch_size);
}

int64_t BatchOrder::RowOf(int64_t step, int64_t index) const {
  const int64_t position = (step - 1) % steps_per_epoch() * batch_size + index;
  if (!shuffle) return position;
  const int64_t first = position - position % window;
  return first + Permute(RandomAt(seed, EpochOf(step)) + first, std::min(window, rows - first),
                         position - first);
}

BatchPart PartOf(int64_t batch_size, int slice, int slices) {
  const int64_t each = batch_size / slices, extra = batch_size % slices;
  return {slice * each + std::min<int64_t>(slice, extra), each + (slice < extra)};
}

}  // namespace gradwire
