#include "trainer/client/local_store.h"

#include <future>

#include "common/base/mutex.h"
#include "common/base/thread_pool.h"
#include "common/checkpoint/page_batch.h"
#include "common/job/commit.h"
#include "pserver/storage/snapshot_sink.h"
#include "trainer/client/initial_pages.h"
#include "trainer/client/local_model.h"

namespace gradwire {
namespace {

class LocalStore : public ParameterStore {
 public:
  LocalStore(StoreContents contents, std::unique_ptr<Updater> updater, uint64_t generation)
      : contents_(std::move(contents)),
        generation_(generation),
        model_(program(), contents_.tensors, std::move(updater)) {}

  const v1::Plan& plan() const override { return contents_.plan; }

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
      absl::Status loaded =
          model_.Load(view.has_checkpoint() ? contents_.checkpoints->Pages(program())
                                            : InitialPages(contents_, false, program()),
                      contents_.table_dir);
      if (loaded.ok() && view.origin() == wire::ClusterView::ORIGIN_CHECKPOINT)
        tables().MarkCheckpoint(NameOf(view.checkpoint()));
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
    model_.Push(tensor, gradient);
  }
  void PushRows(uint32_t, std::vector<Rows> gradients) override {
    model_.PushRows(std::move(gradients));
  }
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
      GW_RETURN_IF_ERROR(status_);
      absl::StatusOr<wire::StepTotals> updated = model_.Update(commit_, step_);
      status_ = updated.status();
      GW_ASSIGN_OR_RETURN(totals, std::move(updated));
      changed = model_.TakeChanged();
    }
    for (size_t i = 0; on_block && i < changed.size(); ++i) on_block(*changed[i]);
    if (commit_.stop_requested() && AddsStep(commit_)) last_step_ = {step_};
    if (commit_.checkpoint_requested() && AddsStep(commit_)) requested_checkpoint_ = step_;
    totals.set_complete_steps(step_);
    return totals;
  }

  absl::Status ReadRows(absl::Span<const RowQuery> queries, bool training) override {
    GW_RETURN_IF_ERROR(EndPrefetch());
    MutexLock lock(mutex_);
    GW_RETURN_IF_ERROR(status_);
    return status_ = model_.ReadRows(queries, training);
  }

  absl::Status PrefetchRows(absl::Span<const RowQuery> queries) override {
    GW_RETURN_IF_ERROR(EndPrefetch());
    MutexLock lock(mutex_);
    for (const RowQuery& query : queries) tables()[query.table].PrepareRead(query.ids, prefetched_);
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
    if (request.has_await_written()) {
      GW_ASSIGN_OR_RETURN(responses[0].body, WriteSnapshot());
      return responses;
    }
    MutexLock lock(mutex_);
    GW_RETURN_IF_ERROR(status_);
    if (request.has_snapshot()) {
      snapshot_ = nullptr;
      sink_ = {};
      const SnapshotSink::Destination destination{.folder = contents_.checkpoints->folder(),
                                                  .generation = generation_,
                                                  .writer_id = generation_};
      GW_ASSIGN_OR_RETURN(snapshot_,
                          sink_.Begin(model_.partition(), request.snapshot(), destination));
    } else {
      GW_ASSIGN_OR_RETURN(responses[0], model_.Answer(requests[0]));
    }
    return responses;
  }

 private:
  const v1::PserverProgram& program() const { return contents_.plan.pservers(0); }
  TableSet& tables() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) { return model_.partition().tables(); }

  absl::Status EndPrefetch() {
    if (!prefetch_.valid()) return absl::OkStatus();
    const absl::Status read = prefetch_.get();
    MutexLock lock(mutex_);
    status_.Update(read);
    if (status_.ok()) status_ = tables().Deliver(prefetched_);
    prefetched_ = {};
    return status_;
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

  const StoreContents contents_;
  const uint64_t generation_;
  uint64_t step_ = 0;
  std::optional<LastStep> last_step_;
  uint64_t requested_checkpoint_ = 0;
  wire::Commit commit_;
  // It takes the pages of the last snapshot.
  SnapshotSink sink_;

  // Keeps the partition from changing while a checkpoint reads pages of it.
  Mutex mutex_;
  absl::Status status_ ABSL_GUARDED_BY(mutex_);
  // Only its pushes need no lock.
  LocalModel model_;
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
