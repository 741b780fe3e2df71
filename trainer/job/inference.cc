#include "trainer/job/inference.h"

#include <numeric>

#include "absl/cleanup/cleanup.h"

namespace gradwire {

Inference::Inference(Setup setup)
    : setup_(std::move(setup)),
      loader_(
          {setup_.executor, setup_.spec, setup_.data, std::bind_front(&Inference::Choose, this)}) {}

size_t Inference::Choose(Batches room) {
  const int64_t size = std::min(rest_.size, setup_.batch_size);
  Batch& batch = room[0];
  batch.step = {.rows = size, .global_rows = size};
  batch.rows.resize(size);
  std::iota(batch.rows.begin(), batch.rows.end(), rest_.first);
  rest_ = {rest_.first + size, rest_.size - size};
  return size > 0;
}

absl::Status Inference::ForEachBatch(BatchPart rows, const Visit& visit) {
  const Executor::Pass pass = setup_.spec.labelled ? Executor::kEvaluate : Executor::kPredict;
  GW_RETURN_IF_ERROR(loader_.Begin(1, setup_.batch_size));
  rest_ = rows;
  // After an error the loader may still be reading the data.
  const absl::Cleanup settle = [this] { loader_.Settle(); };
  for (int64_t left = rows.size; left > 0;) {
    GW_RETURN_IF_ERROR(setup_.interruption());
    GW_ASSIGN_OR_RETURN(const Batches batches, loader_.Next());
    left -= batches[0].step.rows;
    if (left > 0) loader_.Prefetch();
    GW_ASSIGN_OR_RETURN(const Executor::Result result, setup_.executor.Forward(batches[0], pass));
    GW_RETURN_IF_ERROR(visit(batches[0], result));
  }
  return absl::OkStatus();
}

}  // namespace gradwire
