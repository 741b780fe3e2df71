#include "trainer/backend/cuda/device.h"

namespace gradwire::cuda {
namespace {

int64_t PartsOf(int64_t size) {
  constexpr int64_t kPerThread = 64;
  return (size - 1) / kPerThread + 1;
}

}  // namespace

Reduction::Reduction(Around axis) : axis_(axis) {
  do {
    axis.size = PartsOf(axis.size);
    scratch_ += axis.count() * sizeof(Pair) / sizeof(float);
  } while (axis.size > 1);
}

const Pair* Reduction::Run(Device& device, Reduce::Source source, float* scratch) const {
  Reduce level{axis_, 0, source, nullptr, reinterpret_cast<Pair*>(scratch)};
  do {
    level.parts = PartsOf(level.axis.size);
    device.Run(level.axis.outer * level.parts * level.axis.inner, level);
    level.axis.size = level.parts;
    level.earlier = std::exchange(level.out, level.out + level.axis.count());
  } while (level.parts > 1);
  return level.earlier;
}

}  // namespace gradwire::cuda
