#include "trainer/client/local_store.h"

#include <algorithm>
#include <cmath>
#include <future>
#include <numeric>

#include "common/base/machine.h"
#include "common/base/mutex.h"
#include "common/base/thread_pool.h"
#include "common/checkpoint/page_batch.h"
#include "common/job/commit.h"
#include "pserver/storage/snapshot_sink.h"
#include "trainer/client/initial_pages.h"

namespace gradwire {
namespace {

class LocalStore : public ParameterStore {
 public:
  LocalStore(StoreContents contents, std::unique_ptr<Updater> updater, uint64_t generation)
      : contents_(std::move(contents)),
        generation_(generation),
        memory_(NewInPlaceMemory(program(), contents_.tensors, std::move(updater))),
        gradients_(contents_.tensors.size()) {}

  absl::StatusOr<wire::ClusterView> Start() override {
    MutexLock lock(mutex_);
    while (true) {
      wire::ClusterView view;
      view.set_generation(generation_);
      view.add_trainers(0);
      view.set_origin(wire::ClusterView::ORIGIN_INITIAL);
      GW_RETURN_IF_ERROR(contents_.checkpoints->Choose(contents_.plan, view));
      step_ = view.steps();
      // An older checkpoint has a page for every block that a damaged one has written.
      absl::Status loaded = Load(view.has_checkpoint() ? contents_.checkpoints->Pages(program())
                                                       : InitialPages(contents_, false, program()));
      if (loaded.ok() && view.origin() == wire::ClusterView::ORIGIN_CHECKPOINT)
        partition_->tables().MarkCheckpoint(NameOf(view.checkpoint()));
      if (loaded.ok()) return view;
      if (!absl::IsDataLoss(loaded)) return loaded;
      contents_.checkpoints->Reject(loaded);
    }
  }

  absl::Status AwaitTrouble(absl::Duration) override {
    MutexLock lock(mutex_);
    return status_;
  }
  void Push(uint32_t, uint32_t tensor, const float* gradient, size_t) override {
    gradients_[tensor] = gradient;
  }
  void PushRows(uint32_t, std::vector<Rows> gradients) override { rows_ = std::move(gradients); }
  void Commit(std::vector<wire::Commit> commits) override { commit_ = std::move(commits.at(0)); }
  std::optional<LastStep> last_step() override { return last_step_; }
  uint64_t requested_checkpoint() override { return requested_checkpoint_; }
  absl::Status Finish() override { return AwaitTrouble({}); }
  void Abort(const absl::Status& cause) override {
    MutexLock lock(mutex_);
    status_.Update(cause);
  }

  absl::StatusOr<wire::StepTotals> AwaitStep(const OnBlock& on_block) override {
    wire::StepTotals totals;
    std::vector<const v1::Block*> changed;
    step_ += AddsStep(commit_);
    {
      MutexLock lock(mutex_);
      if (status_.ok() && Works(commit_)) status_ = Update(totals);
      GW_RETURN_IF_ERROR(status_);
      changed = TakeChanged();
    }
    std::ranges::fill(gradients_, nullptr);
    rows_.clear();
    for (size_t i = 0; on_block && i < changed.size(); ++i) on_block(*changed[i]);
    if (commit_.stop_requested() && AddsStep(commit_)) last_step_ = {step_};
    if (commit_.checkpoint_requested() && AddsStep(commit_)) requested_checkpoint_ = step_;
    totals.set_complete_steps(step_);
    totals.set_postponed(commit_.meeting());
    if (!commit_.note().empty()) totals.add_notes(commit_.note());
    return totals;
  }

  absl::Status ReadRows(absl::Span<const RowQuery> queries, bool training) override {
    GW_RETURN_IF_ERROR(EndPrefetch());
    MutexLock lock(mutex_);
    GW_RETURN_IF_ERROR(status_);
    DiskReads reads;
    for (const RowQuery& query : queries)
      partition_->tables()[query.table].Read(query.ids, training, query.values, reads);
    status_ = reads.Read();
    if (status_.ok()) status_ = partition_->tables().Deliver(reads);
    return status_;
  }

  absl::Status PrefetchRows(absl::Span<const RowQuery> queries) override {
    GW_RETURN_IF_ERROR(EndPrefetch());
    MutexLock lock(mutex_);
    for (const RowQuery& query : queries)
      partition_->tables()[query.table].PrepareRead(query.ids, prefetched_);
    if (prefetched_.empty()) return absl::OkStatus();
    const auto result = std::make_shared<std::promise<absl::Status>>();
    prefetch_ = result->get_future();
    if (!disk_thread_) disk_thread_.emplace(1);
    disk_thread_->Schedule([this, result] { result->set_value(prefetched_.Read()); });
    return absl::OkStatus();
  }

  // With one partition, there is one request.
  absl::StatusOr<std::vector<Response>> Send(std::vector<Request> requests) override {
    const wire::Request& request = requests.at(0).body;
    std::vector<Response> responses(1);
    auto& [body, payload] = responses[0];
    if (request.has_await_written()) {
      GW_ASSIGN_OR_RETURN(body, WriteSnapshot());
      return responses;
    }
    MutexLock lock(mutex_);
    GW_RETURN_IF_ERROR(status_);
    if (request.has_read_state()) {
      GW_ASSIGN_OR_RETURN(Page page, partition_->Read(request.read_state()));
      GW_RETURN_IF_ERROR(page.Complete());
      *body.mutable_page() = std::move(page.header);
      payload = std::move(page.payload);
    } else if (request.has_write_state()) {
      GW_RETURN_IF_ERROR(partition_->Write(request.write_state(), requests[0].payload));
    } else if (request.has_snapshot()) {
      snapshot_ = nullptr;
      sink_ = {};
      const SnapshotSink::Destination destination{.folder = contents_.checkpoints->folder(),
                                                  .generation = generation_,
                                                  .writer_id = generation_};
      GW_ASSIGN_OR_RETURN(snapshot_, sink_.Begin(*partition_, request.snapshot(), destination));
    } else if (!request.has_read_gradient()) {
      GW_CHECK(request.has_count_rows());
      for (const v1::TableCount& count : partition_->tables().Count()) *body.add_counts() = count;
    }
    return responses;
  }

 private:
  const v1::PserverProgram& program() const { return contents_.plan.pservers(0); }

  // The blocks that have been updated or written since the last call.
  std::vector<const v1::Block*> TakeChanged() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    std::vector<const v1::Block*> blocks;
    changes_seen_.resize(partition_->block_count());
    for (size_t i = 0; i < changes_seen_.size(); ++i) {
      if (std::exchange(changes_seen_[i], partition_->changes(i)) != partition_->changes(i))
        blocks.push_back(&program().blocks(i));
    }
    return blocks;
  }

  absl::Status EndPrefetch() {
    if (!prefetch_.valid()) return absl::OkStatus();
    const absl::Status read = prefetch_.get();
    MutexLock lock(mutex_);
    status_.Update(read);
    if (status_.ok()) status_ = partition_->tables().Deliver(prefetched_);
    prefetched_ = {};
    return status_;
  }

  // Makes a new partition with these pages.
  absl::Status Load(const PageSource& pages) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    partition_.reset();
    partition_ = std::make_unique<Partition>(
        program(),
        TableBudget::Of(program().table_memory(), contents_.table_dir, UsableMemoryBytes()),
        memory_);
    while (true) {
      GW_ASSIGN_OR_RETURN(const std::optional<Page> page, pages());
      if (!page) break;
      GW_RETURN_IF_ERROR(partition_->Write(page->header, page->payload));
    }
    TakeChanged();
    return absl::OkStatus();
  }

  // It runs on the checkpoint's thread, while the steps go on.
  absl::StatusOr<wire::Response> WriteSnapshot() {
    for (bool last = false; !last;) {
      absl::StatusOr<PageBatch> batch;
      {
        MutexLock lock(mutex_);
        batch = PageBatch::Read(snapshot_, kSnapshotBatchBytes);
        last = !batch.ok() || batch->last;
        if (last) snapshot_ = nullptr;
      }
      GW_RETURN_IF_ERROR(batch.status());
      for (Page& page : batch->pages) GW_RETURN_IF_ERROR(sink_.Add(std::move(page)));
    }
    return sink_.Close();
  }

  // Does for one share what a pserver's Replica does for many.
  absl::Status Update(wire::StepTotals& totals) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    const v1::Hyperparameters& hyperparameters = commit_.hyperparameters();
    GW_RETURN_IF_ERROR(partition_->CheckHyperparameters(hyperparameters));
    partition_->AcceptHyperparameters(hyperparameters);
    totals.set_loss_sum(commit_.loss_sum());
    totals.set_samples(commit_.samples());
    totals.set_weight(commit_.weight());
    for (const uint32_t tensor : commit_.absent()) gradients_[tensor] = nullptr;
    const float weight = hyperparameters.average() && commit_.weight() > 0 ? 1 : commit_.weight();
    std::vector<BlockUpdate> updates;
    for (int i = 0; i < program().blocks_size(); ++i) {
      const v1::Block& block = program().blocks(i);
      if (gradients_[block.tensor()] == nullptr) continue;
      // The memory only reads a gradient.
      const Floats gradient(Floats(),
                            const_cast<float*>(gradients_[block.tensor()]) + block.offset());
      updates.push_back(partition_->NewUpdate(i, hyperparameters, {{0, gradient, weight}}));
    }
    TableSet& tables = partition_->tables();
    if (!commit_.rows() || commit_.skips_tables()) rows_.clear();
    const std::vector<MergedRows> rows = tables.Merge({{0, weight, rows_}});

    double squares = 0;
    if (Measures(commit_)) {
      GW_RETURN_IF_ERROR(memory_->Measure(absl::MakeSpan(updates)));
      for (const BlockUpdate& update : updates) {
        GW_RETURN_IF_ERROR(partition_->CheckFinite(update, step_));
        squares += update.sum_of_squares;
      }
      GW_ASSIGN_OR_RETURN(const std::vector<double> buckets, tables.SumsOfSquares(rows, step_));
      squares = std::accumulate(buckets.begin(), buckets.end(), squares);
      totals.set_gradient_norm(std::sqrt(squares));
    }
    for (BlockUpdate& update : updates) partition_->BeginUpdate(update, hyperparameters, squares);
    GW_RETURN_IF_ERROR(memory_->Apply(absl::MakeSpan(updates)));
    for (BlockUpdate& update : updates) {
      GW_RETURN_IF_ERROR(partition_->CheckFinite(update, step_));
      partition_->EndUpdate(update);
    }
    if (commit_.skips_tables()) return absl::OkStatus();
    return tables.Apply(rows, {hyperparameters, squares, step_});
  }

  const StoreContents contents_;
  const uint64_t generation_;
  const std::shared_ptr<BlockMemory> memory_;
  uint64_t step_ = 0;
  std::optional<LastStep> last_step_;
  uint64_t requested_checkpoint_ = 0;
  // The open step's contributions. The gradients are by tensor.
  std::vector<const float*> gradients_;
  std::vector<Rows> rows_;
  wire::Commit commit_;
  // It takes the pages of the last snapshot.
  SnapshotSink sink_;
  // By block: Partition::changes when the last step ended.
  std::vector<uint64_t> changes_seen_;

  // Keeps the partition from changing while a checkpoint reads pages of it.
  Mutex mutex_;
  absl::Status status_ ABSL_GUARDED_BY(mutex_);
  std::unique_ptr<Partition> partition_ ABSL_GUARDED_BY(mutex_);
  PageSource snapshot_ ABSL_GUARDED_BY(mutex_);

  // The rows that PrefetchRows is getting from the disk, on a thread that ends before they do.
  DiskReads prefetched_;
  std::future<absl::Status> prefetch_;
  std::optional<ThreadPool> disk_thread_;
};

}  // namespace

std::unique_ptr<ParameterStore> NewLocalStore(StoreContents contents,
                                              std::unique_ptr<Updater> updater,
                                              uint64_t generation) {
  return std::make_unique<LocalStore>(std::move(contents), std::move(updater), generation);
}

}  // namespace gradwire
