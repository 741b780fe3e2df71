#pragma once

#include <atomic>
#include <optional>

#include "common/job/job_options.h"
#include "common/rows/id_set.h"
#include "common/trace/time_split.h"
#include "gradwire/client.h"
#include "trainer/client/checkpointer.h"

namespace gradwire {

// What Client is made of, with the further calls that the Python package needs. It is internal.
// What has no comment here is as in Client.
class ClientCore {
 public:
  // A trainer's place in its job. The fields mean what those of ClientOptions do.
  struct Cluster {
    static absl::StatusOr<Cluster> FromEnvironment();

    std::vector<std::string> endpoints;
    int trainer = 0;
    int trainers = 1;
    absl::Duration timeout;
    AccessOptions access;
    std::function<absl::Status()> interruption;
  };

  struct Details {
    // If not empty, one for each tensor: its rule, shape, order and type.
    std::vector<v1::TensorSpec> tensors;
    // What tables start with. The ids are distinct, and rise.
    std::vector<Rows> rows;
    // As in SessionOptions.
    std::string address;
    std::vector<v1::Setting> settings;
  };

  // Of `options`, those that apply to scripts count, and `threads`.
  static absl::StatusOr<std::unique_ptr<ClientCore>> Connect(const Cluster& cluster,
                                                             const JobOptions& options,
                                                             ClientModel model, Details details);
  ~ClientCore();

  absl::Status Push(size_t tensor, absl::Span<const float> gradient);
  // The tensor has no gradient after all. That of the Push must still stay until the step ends.
  void Withdraw(size_t tensor) { pushed_.at(tensor) = false; }
  absl::Status PullRows(size_t table, absl::Span<const uint64_t> ids, absl::Span<float> values,
                        bool training);
  absl::Status PushRows(size_t table, absl::Span<const uint64_t> ids,
                        absl::Span<const float> gradients);
  absl::Status SetHyperparameters(const v1::Hyperparameters& hyperparameters);
  absl::Status Wait(float weight, double loss = 0);

  // One step that this trainer has no part in, which in a relaxed job lasts until it has caught up.
  // Returns whether it must do so again.
  absl::StatusOr<bool> SitOut(v1::Activity activity);
  absl::Status CatchUp();
  absl::Status Finish();
  void Abort(const absl::Status& cause);

  // The trainers will agree to stop after the next step, if the job is sync and has checkpoints.
  void AskToStop() { wants_stop_ = true; }
  bool stopping() const { return stopping_; }
  // The steps of a checkpoint for which a script should save its state before its next commit.
  std::optional<uint64_t> script_due() const {
    return relaxed() ? script_due_ : checkpointer_->DueAt(steps_);
  }
  Checkpointer& checkpointer() { return *checkpointer_; }

  // For what the store offers between steps. An error fails the job.
  absl::Status UseStore(const std::function<absl::Status(ParameterStore&)>& use);
  absl::Status CheckTable(size_t table) const { return CheckRows(table, 0, 0); }

  // The tensors that have got new values since the last call.
  std::vector<uint32_t> TakeChanged();
  // Of the last step. Its `loss_sum` is weighted.
  const v1::StepTotals& totals() const { return totals_; }
  const v1::Plan& plan() const { return contents_.plan; }
  absl::Span<float> values(size_t tensor) const { return model_.tensors.at(tensor).values; }
  uint64_t steps() const { return steps_; }
  bool failed() const { return !failure_.ok(); }

 private:
  struct Table {
    // What has been pushed in this step.
    bool pushed = false;
    std::vector<uint64_t> ids;
    std::vector<float> gradients;
    // The same, merged.
    IdSet distinct;
    std::vector<float> sums;
    std::vector<uint32_t> sightings;
  };

  ClientCore(const Cluster& cluster, const JobOptions& options, ClientModel model, v1::Plan plan,
             TraceFile trace);

  bool relaxed() const { return plan().pservers(0).relaxed(); }
  size_t WidthOf(size_t table) const { return plan().trainer().tables(table).width(); }
  absl::Status CheckOpen() const;
  absl::Status CheckBetweenSteps() const;
  absl::Status CheckRows(size_t table, size_t ids, size_t values) const;
  // Keeps an error of the store's.
  absl::Status Note(const absl::Status& status);
  Rows Merge(uint32_t index, absl::Span<const uint64_t> ids, absl::Span<const float> values);
  absl::Status Step(v1::Commit commit);
  absl::Status Refresh(uint64_t needed);
  absl::Status SitOutAll(v1::Activity activity);
  absl::Status FetchExactWeights();

  ClientModel model_;
  const JobOptions options_;
  std::optional<FolderLock> folder_lock_;
  StoreContents contents_;
  const bool local_;
  const bool first_;
  const uint64_t staleness_;
  const TraceFile trace_;
  TimeSplit split_;
  // Between two steps it is the program's own time, which all counts as compute.
  std::optional<TimeSplit::Scope> phase_;
  std::vector<bool> pushed_;
  std::vector<bool> changed_;
  // There is nothing left to sit out.
  bool all_finished_ = false;
  std::vector<Table> tables_;
  IdSet pulled_ids_;
  std::vector<float> pulled_rows_;
  std::vector<uint32_t> positions_;
  uint64_t steps_ = 0;
  v1::StepTotals totals_;
  std::optional<uint64_t> script_due_;
  std::atomic<bool> wants_stop_ = false;
  bool stopping_ = false;
  bool finished_ = false;
  absl::Status failure_;
  // Last, since they read the rest until they are gone.
  std::unique_ptr<ParameterStore> store_;
  std::unique_ptr<Checkpointer> checkpointer_;
};

}  // namespace gradwire
