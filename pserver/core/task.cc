#include "pserver/core/task.h"

#include <algorithm>
#include <cmath>

namespace gradwire::pserver {
namespace {

absl::Status Update(Gradients gradients, BufferPool& pool, Task::Item& item) {
  GW_ASSIGN_OR_RETURN(item.new_weights, pool.Take(item.size));
  UpdateBuffers buffers{item.weights.get(), item.new_weights.get(), {}, item.size};
  for (size_t i = 0; i < item.rule.slots(); ++i) {
    if (const Floats old = item.slots[i]; !old || item.copies_slots) {
      GW_ASSIGN_OR_RETURN(item.slots[i], pool.Take(item.size));
      if (old) {
        std::copy_n(old.get(), item.size, item.slots[i].get());
      } else {
        std::fill_n(item.slots[i].get(), item.size, 0.0f);
      }
    }
    buffers.slots[i] = item.slots[i].get();
  }
  item.finite = ApplyUpdate(item.rule, gradients, buffers);
  // The gradients are needed further only to say who is to blame.
  if (item.finite) item.parts.clear();
  return absl::OkStatus();
}

}  // namespace

void Task::Run() {
  if (write) status = std::exchange(write, nullptr)();
  std::vector<WeightedGradient> gradients;
  for (Item& item : items) {
    if (item.parts.empty()) continue;
    gradients.clear();
    for (const Part& part : item.parts) gradients.push_back({part.values.get(), part.weight});
    if (kind == kUpdate) {
      status.Update(Update(gradients, pool, item));
    } else {
      item.sum_of_squares = SumOfSquares(gradients, item.size);
      item.finite = std::isfinite(item.sum_of_squares);
    }
  }
}

}  // namespace gradwire::pserver
