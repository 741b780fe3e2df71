#include "tools/bench/all_reduce.h"

#include <algorithm>

#include "common/tensor/host_memory.h"

namespace gradwire {

absl::StatusOr<Figures> RunAllReduceBench(int64_t bytes, const Timing& timing,
                                          const collective::Group& world) {
  const int64_t count = bytes / sizeof(float);
  GW_ASSIGN_OR_RETURN(const Floats values, AllocateHost(count));
  const collective::Array array{collective::DType::kFloat32, {count}, values.get()};
  std::fill_n(values.get(), count, world.rank() + 1);
  const auto step = [&](int index) {
    GW_RETURN_IF_ERROR(
        world.AllReduce(array, collective::ReduceOp::kSum, {.output = array}).Wait().status());
    if (index > 0) return absl::OkStatus();
    const float sum = world.size() * (world.size() + 1) / 2.0;
    if (std::count(values.get(), values.get() + count, sum) != count) {
      return absl::InternalError("the sum is wrong");
    }
    // Zeros stay finite however often they are added.
    std::fill_n(values.get(), count, 0);
    return absl::OkStatus();
  };
  GW_ASSIGN_OR_RETURN(Figures figures, TimeSteps("all_reduce", timing, world, step));
  if (world.rank() == 0) figures["size"] = bytes;
  return figures;
}

}  // namespace gradwire
