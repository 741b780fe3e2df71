#pragma once

#include <atomic>
#include <optional>

#include "trainer/api/client_model.h"
#include "trainer/api/row_gradient.h"
#include "trainer/api/row_reader.h"
#include "trainer/client/worker.h"

namespace gradwire {

// What a script may add to a commit. The fields of wire::Commit that have these names explain them.
struct RoundOptions {
  std::string note;
  std::string agenda;
  bool meeting = false;
  bool continues = false;
  bool skips_tables = false;
  bool measure = false;
  bool keep_gradient = false;
};

// Drives a Worker for a program that computes its own gradients. It checks that program's
// arguments, and gathers each step's pushes into a commit. Client and the Python package are built
// on it, and gradwire/client.h has the contracts of the calls that have no comment here.
class ClientCore {
 public:
  // `cluster` is valid, and its access is not loaded yet. Of `options`, those that apply to scripts
  // count, and `threads`.
  static absl::StatusOr<std::unique_ptr<ClientCore>> Connect(SessionOptions cluster,
                                                             const JobOptions& options,
                                                             ClientModel model,
                                                             const ModelDetails& details);

  absl::Status Push(size_t tensor, absl::Span<const float> gradient);
  // The tensor has no gradient after all. That of the Push must still stay until the step ends.
  void Withdraw(size_t tensor) { pushed_.at(tensor) = false; }
  absl::Status PullRows(const RowLookup& lookup);
  // PullRows in parts, for several tables and for a caller that must not block for long. These mean
  // what RowReader's Begin, EndWithin and Prefetch do. Only an async job reads rows ahead.
  absl::StatusOr<RowReader::IdLists> BeginLookups(absl::Span<const RowLookup> lookups,
                                                  absl::Span<const RowLookup> guesses);
  absl::StatusOr<bool> EndLookupsWithin(absl::Duration patience);
  absl::Status Prefetch(absl::Span<const RowLookup> lookups);
  absl::Status PushRows(size_t table, absl::Span<const uint64_t> ids,
                        absl::Span<const float> gradients);
  // Makes this the table's whole gradient. It must stay as it is until the round ends.
  absl::Status PushRows(size_t table, std::shared_ptr<RowGradient> gradient);
  // Writes a table between two steps. No later lookup gets rows that were read before.
  absl::Status WriteTable(const TableContents& contents);
  // Further groups may follow those that there are.
  absl::Status SetHyperparameters(const v1::Hyperparameters& hyperparameters);
  // Whatever becomes of the round, it uses up the pushes.
  absl::Status Wait(float weight, double loss = 0, const RoundOptions& round = {});
  // Wait in parts, for a caller that must not block for long. If `begins_wait_at_once`, BeginWait
  // does not wait for other processes, and neither does EndWait once WaitEndsWithin has said so.
  bool begins_wait_at_once() const;
  absl::Status BeginWait(float weight, double loss, const RoundOptions& round);
  bool WaitEndsWithin(absl::Duration patience) { return worker_->StepEndsWithin(patience); }
  absl::Status EndWait();
  // The totals of the last Wait or SitOut.
  const wire::StepTotals& totals() const { return totals_; }

  // Waits for one step that this trainer has no part in, which in a relaxed job lasts until it has
  // caught up. Returns whether it must do so again.
  absl::StatusOr<bool> SitOut(wire::Activity activity, const std::string& note = {});
  absl::Status CatchUp() { return SitOutAll(wire::ACTIVITY_WAITING); }
  absl::Status Finish();
  void Abort(const absl::Status& cause);

  // The trainers will agree on a step to stop after, if the job has checkpoints.
  void AskToStop() { wants_to_stop_ = true; }
  // Lends the Worker for what it offers between steps. An error fails the job.
  absl::Status UseWorker(const std::function<absl::Status(Worker&)>& use);
  const Worker& worker() const { return *worker_; }
  absl::Status CheckTable(size_t table) const { return CheckIds(table, 0); }

  // The tensors that have got new values since the last call.
  std::vector<uint32_t> TakeChanged();
  absl::Span<float> values(size_t tensor) const { return model_.tensors.at(tensor).values; }
  int groups() const { return model_.hyperparameters.groups_size(); }
  uint64_t steps() const { return worker_->counts().steps; }
  bool failed() const { return !failure_.ok(); }

 private:
  ClientCore(const SessionOptions& cluster, ClientModel model, const ModelDetails& details,
             TraceFile trace);

  size_t WidthOf(size_t table) const { return model_.tables[table].table.width(); }
  absl::Status CheckOpen() const;
  absl::Status CheckIds(size_t table, size_t ids) const;
  absl::Status CheckRows(size_t table, size_t ids, size_t values) const;
  absl::Status CheckRound(const RoundOptions& round) const;
  absl::Status CheckLearns(size_t table) const;
  // Checks lookups that have no room for their values.
  absl::Status CheckAnnounced(absl::Span<const RowLookup> lookups) const;
  // Like UseWorker, for the RowReader.
  absl::Status UseReader(absl::FunctionRef<absl::Status(RowReader&)> use);
  // Like UseWorker, for a call that waits for a step, and so ends the program's own time.
  absl::Status AwaitStep(const std::function<absl::Status(Worker&)>& use);
  absl::Status SitOutAll(wire::Activity activity);

  ClientModel model_;
  const bool is_trainer_0_;
  const bool takes_checkpoints_;
  std::optional<FolderLock> folder_lock_;
  const TraceFile trace_;
  TimeSplit split_;
  // The time between two steps is the program's own, which all counts as compute.
  std::optional<TimeSplit::Scope> program_time_;
  // By tensor: whether it has a gradient in this step, and whether it has new values.
  std::vector<bool> pushed_;
  std::vector<bool> changed_;
  // By table: its gradient in this step, or null. And those of the round that is being waited for.
  std::vector<std::shared_ptr<RowGradient>> row_gradients_;
  std::vector<std::shared_ptr<RowGradient>> committed_rows_;
  std::optional<RowReader> reader_;
  // Whether the round that is being waited for continues a step.
  bool continues_ = false;
  wire::StepTotals totals_;
  std::atomic<bool> wants_to_stop_ = false;
  bool finished_ = false;
  absl::Status failure_;
  // It is last, since it reads the rest until it is gone.
  std::unique_ptr<Worker> worker_;
};

}  // namespace gradwire
