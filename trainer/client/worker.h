#pragma once

#include <atomic>

#include "common/optimizer/updater.h"
#include "common/trace/time_split.h"
#include "trainer/client/checkpointer.h"
#include "trainer/client/step_policy.h"

namespace gradwire {

// A trainer's part in a job, until its view ends unplanned: its steps, its waits for the others,
// its checkpoints, the resizes and its end. The native loop, scripts, the plain client and the
// simulator all drive this one class, and only compute the gradients. It does no I/O but through
// its Runtime.
//
//   Start
//   while there is a NextPart:
//     BeginStep, then compute; Commit and Push in any order; EndStep
//   SitOut, until the others have no work left
//   if it has paused: Resume, and look for a part again
//   Conclude, Finish
//
// It is for one thread at a time, except where a call says otherwise. After an error, call Abort.
class Worker {
 public:
  // What the program hears of its steps. Each may be null.
  struct Listener {
    // A commit is about to go, after which new values may overwrite the tensors at any moment.
    std::function<absl::Status()> before_commit;
    // A block of a tensor has got new values.
    ParameterStore::OnBlock on_block;
    // A step has ended. This comes before the checkpoint of that step is taken.
    std::function<absl::Status(const wire::StepTotals&)> on_totals;
  };

  struct Setup {
    // Valid, with the plan made from them.
    JobOptions options;
    SessionOptions cluster;
    // The Worker fills in the checkpoints.
    StoreContents contents;
    // What a checkpoint must agree with.
    v1::Manifest job;
    // A program that sets this is replayable: each of its parts follows from the part's index, and
    // it keeps no state of its own. Unless its store does, it can then take up the job at any step,
    // and stands in for a lost trainer in a relaxed job. Any other resumes from a checkpoint.
    std::optional<uint64_t> total_steps;
    // A program that is not replayable may set this, and then calls TakeCheckpoint itself.
    bool takes_checkpoints = false;
    // Whether the job should stop, with a checkpoint. It may be null.
    std::function<bool()> wants_to_stop;
    // Whether this trainer should leave the job to the others. It may be null.
    std::function<bool()> wants_to_leave;
    // Applies the updates of a job with no pservers, or in mode geo.
    std::unique_ptr<Updater> updater;
  };

  // `split` and `runtime` must outlive it.
  Worker(Setup setup, TimeSplit& split, Runtime& runtime);
  // Unless it has finished, this fails the job.
  ~Worker();

  // Waits until every trainer is there, and leaves the job's present values in the tensors.
  absl::Status Start();
  void Listen(Listener listener) { listener_ = std::move(listener); }

  // This trainer's next part, or nothing at the job's end. Another thread may call it while the
  // part before is being trained.
  absl::StatusOr<std::optional<Part>> NextPart();
  Part PartAt(uint64_t index) const { return policy_->PartAt(index); }
  // Waits until the part may be trained on the present weights. Returns false if it has been given
  // back, since an earlier part has lost its trainer. In lockstep it returns at once, and may come
  // before the EndStep of the step before.
  absl::StatusOr<bool> BeginStep(const Part& part);
  // The slices of each share that the trainer contributes for a part. Only a sync job with --slices
  // may have several.
  std::vector<SliceRun> SharesOf(const Part& part) const { return policy_->SharesOf(part); }
  // These mean what those of the ParameterStore do. A commit has the program's figures, and the
  // Worker adds the rest.
  absl::Status Commit(wire::Commit commit);
  absl::Status CommitShares(std::vector<wire::Commit> commits);
  void Push(uint32_t tensor, const float* gradient, size_t ready = SIZE_MAX, uint32_t share = 0) {
    store_->Push(share, tensor, gradient, ready);
  }
  void PushRows(std::vector<Rows> gradients, uint32_t share = 0) {
    store_->PushRows(share, std::move(gradients));
  }
  // Waits for the new values of the step that has been committed, if one has, and takes a
  // checkpoint if that is due. If the totals say that the round was postponed, or the commit has
  // continued a step, the next commit needs no new part.
  absl::Status EndStep();
  // Begins the wait of EndStep, for at most this long. Returns whether that wait is over.
  bool StepEndsWithin(absl::Duration patience);
  // Makes the present step the job's last, if the lead's `ends` says so. Every trainer of a sync
  // job must call it after the same step, and the others wait for the lead's call.
  absl::Status AgreeOnEnd(bool ends);
  // Takes the checkpoint that is due, if one is. Call it between two steps.
  absl::Status TakeCheckpoint();

  // In a relaxed job, fetches the present values once this many of the job's steps are complete.
  absl::Status Refresh(uint64_t complete_steps);
  // Waits for the others once, as a trainer that has no work for now or for good. Returns whether
  // the job goes on, so that a replayable program should look for a part and any other sit out
  // again. The other trainers get `note`.
  absl::StatusOr<bool> SitOut(wire::Activity activity, const std::string& note = {});
  // Goes on in the next roster's view, after a pause. The trainer's rank, its shares and the plan's
  // placement may have changed. kLeft means that the job goes on without it. A program that is not
  // replayable never sees a pause, since EndStep resumes for it.
  absl::Status Resume();
  // Replaces the rounded weights that a compression has left in the tensors by the exact ones.
  absl::Status FetchExactWeights();
  // Writes the last checkpoint, once the job has no work left or has stopped.
  absl::Status Conclude();
  // Waits until every trainer has finished.
  absl::Status Finish();
  // Fails the job, unless the cause is that the view has ended.
  void Abort(const absl::Status& cause);

  // What the process's next Worker should start with, once this one's view has ended.
  SessionOptions NextCluster();

  // The store also serves rows, state and the blocks of a step that has not ended.
  ParameterStore& store() { return *store_; }
  WholeState state() { return {*store_, plan()}; }
  // In mode geo it is the plan of the trainer's own model.
  const v1::Plan& plan() const { return store_ ? store_->plan() : setup_.contents.plan; }
  // The folder of the job's checkpoints, or null.
  const CheckpointFolder* folder() const;

  // The rest is for a Worker that has started.

  // The view with which it has started.
  const wire::ClusterView& view() const { return view_; }
  // The job as it is now: its roster, this trainer's id, and how many slices a batch has.
  const wire::Roster& roster() const { return setup_.cluster.roster; }
  uint32_t id() const { return setup_.cluster.trainer; }
  uint32_t rank() const { return setup_.cluster.rank().value_or(0); }
  bool leads() const { return setup_.cluster.rank() == 0; }
  uint32_t slice_count() const { return slice_count_; }
  bool lockstep() const { return policy_->lockstep(); }
  bool merges_gradients() const { return policy_->merges_gradients(); }
  StepCounts counts() const {
    return {steps_, totals_.complete_steps(), last_step_, checkpoint_due_ && !totals_.postponed()};
  }
  // The totals of the last step.
  const wire::StepTotals& totals() const { return totals_; }
  bool step_is_open() const { return phase_ == kCommitted; }
  // Whether this trainer has made the job's last step, or the one that all have agreed to stop
  // after. It is never true of a trainer that claims its parts, which learns that from NextPart.
  bool has_ended() const { return (lockstep() || !replayable()) && steps_ >= last_step_; }
  // Whether AgreeOnEnd has ended the steps.
  bool has_ended_early() const { return has_ended_early_; }
  // Whether the steps have ended only for a resize.
  bool has_paused() const { return pauses_; }
  // Whether SitOut has found that no trainer will work again.
  bool all_have_finished() const { return phase_ == kDrained; }
  // Whether a checkpoint is to be taken before the next step, for which a script must save its own
  // state first.
  bool checkpoint_is_due() const { return checkpoint_due_.has_value(); }
  Checkpointer& checkpointer() { return *checkpointer_; }

  absl::Status CheckInvariants() const;

 private:
  enum Phase { kNew, kBetweenSteps, kCommitted, kDrained, kOver };

  bool replayable() const { return setup_.total_steps.has_value(); }
  absl::StatusOr<std::unique_ptr<ParameterStore>> NewStore();
  // Sends any commit, and takes the checkpoint that must come before it.
  absl::Status Send(wire::Commit commit);
  absl::Status Send(std::vector<wire::Commit> commits);
  void BeginView(const wire::ClusterView& view);
  // Counts the time from now to the end of the committed step as a wait, unless that has begun.
  void BeginWaiting();
  // Notes a checkpoint of a step that is complete everywhere. A replayable program takes it at
  // once, if it can publish it then. Any other waits for its next commit or its call of
  // TakeCheckpoint, so that the checkpoint has what the program does until then.
  absl::Status MarkCheckpoint(std::optional<uint64_t> steps);
  // Whether every trainer has saved its own files for the checkpoint that was taken last.
  bool TrainersHaveSaved() const;
  void NoteAgreedStop();

  Setup setup_;
  TimeSplit& split_;
  Runtime& runtime_;
  Listener listener_;
  Phase phase_ = kNew;
  wire::ClusterView view_;
  std::unique_ptr<StepPolicy> policy_;
  // The part that has begun last, and the last commit with its step for the trace.
  Part part_;
  wire::Commit commit_;
  uint64_t committed_step_ = 0;
  std::optional<TimeSplit::Scope> waiting_;
  wire::StepTotals totals_;
  uint64_t steps_ = 0;
  // NextPart's thread uses these two as well.
  std::atomic<uint64_t> last_step_;
  std::atomic<bool> pauses_ = false;
  bool has_ended_early_ = false;
  uint32_t slice_count_ = 1;
  std::optional<uint64_t> checkpoint_due_;
  // These are last, since their threads use the rest.
  std::unique_ptr<ParameterStore> store_;
  std::unique_ptr<Checkpointer> checkpointer_;
};

}  // namespace gradwire
