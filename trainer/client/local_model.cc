#include "trainer/client/local_model.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "common/base/machine.h"
#include "common/job/commit.h"

namespace gradwire {

LocalModel::LocalModel(const v1::PserverProgram& program, const std::vector<float*>& tensors,
                       std::unique_ptr<Updater> updater, uint32_t trainer)
    : program_(program),
      memory_(NewInPlaceMemory(program, tensors, std::move(updater))),
      trainer_(trainer),
      gradients_(tensors.size()),
      changes_seen_(program.blocks_size()) {}

absl::Status LocalModel::Load(const PageSource& pages, const std::string& table_dir) {
  partition_.reset();
  partition_ = std::make_unique<Partition>(
      program_, TableBudget::Of(program_.table_memory(), table_dir, UsableMemoryBytes()), memory_);
  GW_RETURN_IF_ERROR(VisitPages(
      pages, [this](const Page& page) { return partition_->Write(page.header, page.payload); }));
  TakeChanged();
  return absl::OkStatus();
}

absl::Status LocalModel::ReadRows(absl::Span<const RowQuery> queries, bool training) {
  DiskReads reads;
  for (const RowQuery& query : queries)
    partition_->tables()[query.table].Read(query.ids, training, query.values, reads);
  GW_RETURN_IF_ERROR(reads.Read());
  return partition_->tables().Deliver(reads);
}

absl::StatusOr<Response> LocalModel::Answer(const Request& request) {
  Response response;
  if (request.body.has_read_state()) {
    GW_ASSIGN_OR_RETURN(Page page, partition_->Read(request.body.read_state()));
    GW_RETURN_IF_ERROR(page.Complete());
    *response.body.mutable_page() = std::move(page.header);
    response.payload = std::move(page.payload);
  } else if (request.body.has_write_state()) {
    GW_RETURN_IF_ERROR(partition_->Write(request.body.write_state(), request.payload));
  } else if (!request.body.has_read_gradient()) {
    GW_CHECK(request.body.has_count_rows());
    for (const v1::TableCount& count : partition_->tables().Count())
      *response.body.add_counts() = count;
  }
  return response;
}

absl::Span<const Rows> LocalModel::RowsOf(const wire::Commit& commit) const {
  const bool counts = Works(commit) && commit.rows() && !commit.skips_tables();
  return counts ? rows_ : absl::Span<const Rows>();
}

absl::StatusOr<wire::StepTotals> LocalModel::Update(const wire::Commit& commit, uint64_t step) {
  wire::StepTotals totals;
  if (Works(commit)) GW_RETURN_IF_ERROR(Apply(commit, step, totals));
  std::ranges::fill(gradients_, nullptr);
  rows_.clear();
  totals.set_postponed(commit.meeting());
  if (!commit.note().empty()) totals.add_notes(commit.note());
  return totals;
}

std::vector<const v1::Block*> LocalModel::TakeChanged() {
  std::vector<const v1::Block*> blocks;
  for (size_t i = 0; i < changes_seen_.size(); ++i) {
    if (std::exchange(changes_seen_[i], partition_->changes(i)) != partition_->changes(i))
      blocks.push_back(&program_.blocks(i));
  }
  return blocks;
}

absl::Status LocalModel::Apply(const wire::Commit& commit, uint64_t step,
                               wire::StepTotals& totals) {
  const v1::Hyperparameters& hyperparameters = commit.hyperparameters();
  GW_RETURN_IF_ERROR(partition_->CheckHyperparameters(hyperparameters));
  partition_->AcceptHyperparameters(hyperparameters);
  totals.set_loss_sum(commit.loss_sum());
  totals.set_samples(commit.samples());
  totals.set_weight(commit.weight());
  for (const uint32_t tensor : commit.absent()) gradients_[tensor] = nullptr;
  const float weight = hyperparameters.average() && commit.weight() > 0 ? 1 : commit.weight();
  std::vector<BlockUpdate> updates;
  for (int i = 0; i < program_.blocks_size(); ++i) {
    const v1::Block& block = program_.blocks(i);
    if (gradients_[block.tensor()] == nullptr) continue;
    // The memory only reads a gradient.
    const Floats gradient(Floats(),
                          const_cast<float*>(gradients_[block.tensor()]) + block.offset());
    updates.push_back(partition_->NewUpdate(i, hyperparameters, {{trainer_, gradient, weight}}));
  }
  TableSet& tables = partition_->tables();
  const absl::Span<const Rows> given = RowsOf(commit);
  const std::vector<MergedRows> rows =
      tables.Merge({{trainer_, weight, {given.begin(), given.end()}}});

  double squares = 0;
  if (Measures(commit)) {
    GW_RETURN_IF_ERROR(memory_->Measure(absl::MakeSpan(updates)));
    for (const BlockUpdate& update : updates) {
      GW_RETURN_IF_ERROR(partition_->CheckFinite(update, step));
      squares += update.sum_of_squares;
    }
    GW_ASSIGN_OR_RETURN(const std::vector<double> buckets, tables.SumsOfSquares(rows, step));
    squares = std::accumulate(buckets.begin(), buckets.end(), squares);
    totals.set_gradient_norm(std::sqrt(squares));
  }
  for (BlockUpdate& update : updates) partition_->BeginUpdate(update, hyperparameters, squares);
  GW_RETURN_IF_ERROR(memory_->Apply(absl::MakeSpan(updates)));
  for (BlockUpdate& update : updates) {
    GW_RETURN_IF_ERROR(partition_->CheckFinite(update, step));
    partition_->EndUpdate(update);
  }
  if (commit.skips_tables()) return absl::OkStatus();
  return tables.Apply(rows, {hyperparameters, squares, step});
}

}  // namespace gradwire
