#pragma once

#include "pserver/storage/partition.h"
#include "trainer/client/parameter_store.h"

namespace gradwire {

// A whole model and its optimizer in the trainer's own process, on the CPU or on a GPU. It does for
// one share what the pservers do for many. It is for one thread at a time, except that pushes touch
// nothing that the other calls read between two updates.
class LocalModel {
 public:
  // The weights are `tensors`, which lie in the updater's memory. `program` must outlive it. Errors
  // name `trainer`.
  LocalModel(const v1::PserverProgram& program, const std::vector<float*>& tensors,
             std::unique_ptr<Updater> updater, uint32_t trainer = 0);

  // Begins anew, with the weights that are in the tensors and then these pages. Call it first.
  absl::Status Load(const PageSource& pages, const std::string& table_dir = {});
  Partition& partition() { return *partition_; }

  // These mean what the ParameterStore's do.
  void Push(uint32_t tensor, const float* gradient) { gradients_[tensor] = gradient; }
  void PushRows(std::vector<Rows> gradients) { rows_ = std::move(gradients); }
  absl::Status ReadRows(absl::Span<const RowQuery> queries, bool training);
  // Takes a request that reads or writes state, reads a gradient or counts rows.
  absl::StatusOr<Response> Answer(const Request& request);

  // The rows' gradients that Update will apply for this commit.
  absl::Span<const Rows> RowsOf(const wire::Commit& commit) const;
  // Uses up the pushes, and applies them if the commit works. The totals lack the count of steps.
  absl::StatusOr<wire::StepTotals> Update(const wire::Commit& commit, uint64_t step);
  // The blocks that have been updated or written since the last call.
  std::vector<const v1::Block*> TakeChanged();

 private:
  absl::Status Apply(const wire::Commit& commit, uint64_t step, wire::StepTotals& totals);

  const v1::PserverProgram& program_;
  const std::shared_ptr<BlockMemory> memory_;
  const uint32_t trainer_;
  std::unique_ptr<Partition> partition_;
  // The open step's contributions. The gradients are by tensor.
  std::vector<const float*> gradients_;
  std::vector<Rows> rows_;
  // By block: Partition::changes at the last TakeChanged.
  std::vector<uint64_t> changes_seen_;
};

}  // namespace gradwire
