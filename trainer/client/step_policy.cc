#include "trainer/client/step_policy.h"

#include <algorithm>

#include "common/job/commit.h"
#include "common/plan/limits.h"

namespace gradwire {
namespace {

wire::Commit RefreshUntil(uint64_t steps) {
  wire::Commit commit;
  commit.set_refresh(steps);
  return commit;
}

wire::Commit Idle(wire::Activity activity) {
  wire::Commit commit;
  commit.set_activity(activity);
  return commit;
}

// Each trainer has the same slices of every step.
class LockstepPolicy : public StepPolicy {
 public:
  explicit LockstepPolicy(const Job& job)
      : shares_(OwnSharesOf(job.view, job.rank, false).slices),
        lengths_may_differ_(!job.local && !job.replayable),
        next_(job.view.steps()) {}

  bool lockstep() const override { return true; }
  absl::StatusOr<uint64_t> TakePart(ParameterStore&) override { return next_++; }
  Part PartAt(uint64_t index) const override {
    return {index, index + 1, {shares_[0].first, shares_.back().end() - shares_[0].first}};
  }

  // A trainer whose data has run out commits empty steps, which keeps it up to date.
  std::optional<wire::Commit> IdleCommit(wire::Activity activity,
                                         const StepCounts&) const override {
    return lengths_may_differ_ ? std::optional(Idle(activity)) : std::nullopt;
  }
  bool GoesOn(wire::Activity activity, const StepCounts&,
              const wire::StepTotals& totals) const override {
    return totals.postponed() || totals.activity() < activity;
  }

 protected:
  const std::vector<SliceRun> shares_;
  const bool lengths_may_differ_;

 private:
  uint64_t next_;
};

// Mode sync: each step waits for all trainers, and merges their gradients.
class SyncPolicy : public LockstepPolicy {
 public:
  explicit SyncPolicy(const Job& job)
      : LockstepPolicy(job), trainers_save_(lengths_may_differ_ || job.has_local_state) {}

  bool merges_gradients() const override { return true; }
  std::vector<SliceRun> SharesOf(const Part&) const override { return shares_; }
  std::optional<wire::Commit> LastCommit() const override {
    return trainers_save_ ? std::optional(Idle(wire::ACTIVITY_FINISHED)) : std::nullopt;
  }

 private:
  const bool trainers_save_;
};

// Mode geo: each trainer makes its part of a step into an update of its own model, and its store
// does the exchanges.
class GeoPolicy : public LockstepPolicy {
 public:
  using LockstepPolicy::LockstepPolicy;

  // A stop leaves the last steps unmerged, as they would be if the job went on. And a trainer with
  // no work may have counted steps that nobody has made, so it asks before it takes a checkpoint.
  std::optional<wire::Commit> IdleCommit(wire::Activity activity,
                                         const StepCounts& counts) const override {
    if (counts.steps >= counts.last_step) return std::nullopt;
    std::optional<wire::Commit> commit = LockstepPolicy::IdleCommit(activity, counts);
    if (commit) commit->set_meeting(counts.checkpoint_needs_meeting);
    return commit;
  }
  std::optional<wire::Commit> LastCommit() const override {
    wire::Commit commit;
    commit.set_meeting(true);
    return commit;
  }
};

// Modes async and ssp: each part is an update of its own. In ssp a part may be only `staleness`
// steps ahead of the oldest that is not done, and async is the same with no bound.
class RelaxedPolicy : public StepPolicy {
 public:
  explicit RelaxedPolicy(const Job& job)
      : rank_(job.rank),
        parts_(SliceCount(job.view)),
        staleness_(job.options.mode == "ssp" ? job.options.staleness.value_or(kDefaultStaleness)
                                             : UINT64_MAX) {}

  bool lockstep() const override { return false; }
  Part PartAt(uint64_t index) const override {
    return {index, index / parts_ + 1, {uint32_t(index % parts_), 1}};
  }
  uint64_t StepsNeededFor(uint64_t step) const override {
    return step - 1 - std::min(step - 1, staleness_);
  }
  void Label(const Part& part, const StepCounts& counts, wire::Commit& commit) const override {
    commit.set_staleness(part.step - 1 - std::min(part.step - 1, counts.complete_steps));
  }

 protected:
  const uint32_t rank_;
  const uint32_t parts_;

 private:
  const uint64_t staleness_;
};

// A relaxed job whose trainers claim their parts from the pservers' work queue, so that a fast one
// takes more, and a lost one's parts go to the others.
class WorkQueuePolicy : public RelaxedPolicy {
 public:
  using RelaxedPolicy::RelaxedPolicy;

  absl::StatusOr<uint64_t> TakePart(ParameterStore& store) override {
    Request request;
    wire::Claim& claim = *request.body.mutable_claim();
    claim.set_number(++claims_);
    if (std::exchange(gives_back_, false)) claim.set_returned(claimed_);
    GW_ASSIGN_OR_RETURN(const std::vector<Response> responses, store.Send({std::move(request)}));
    return claimed_ = responses[0].body.part();
  }
  void GiveBack() override { gives_back_ = true; }
  void Label(const Part& part, const StepCounts& counts, wire::Commit& commit) const override {
    RelaxedPolicy::Label(part, counts, commit);
    commit.set_part(part.index);
  }

  // The lead saves the job's results, so it waits for the last part, and takes it if that is lost.
  std::optional<wire::Commit> IdleCommit(wire::Activity, const StepCounts& counts) const override {
    return rank_ == 0 ? std::optional(RefreshUntil(counts.last_step)) : std::nullopt;
  }
  bool GoesOn(wire::Activity, const StepCounts& counts, const wire::StepTotals&) const override {
    return counts.complete_steps < counts.last_step;
  }

 private:
  uint64_t claims_ = 0;
  uint64_t claimed_ = 0;
  bool gives_back_ = false;
};

// A relaxed job whose trainers choose their own data and lengths, as scripts do. Each counts its
// own steps.
class OwnPacePolicy : public RelaxedPolicy {
 public:
  explicit OwnPacePolicy(const Job& job) : RelaxedPolicy(job), next_step_(job.view.steps()) {}

  absl::StatusOr<uint64_t> TakePart(ParameterStore&) override {
    return next_step_++ * parts_ + rank_;
  }
  uint64_t StepsAfter(const StepCounts& counts, const wire::Commit& commit,
                      const wire::StepTotals& totals) const override {
    if (commit.refresh() == kRefreshAtTheEnd) return totals.complete_steps();
    return counts.steps + AddsStep(commit);
  }

  // The lead saves the job's results, so at the end it waits for all of them.
  std::optional<wire::Commit> IdleCommit(wire::Activity activity,
                                         const StepCounts& counts) const override {
    const bool awaits_all = activity == wire::ACTIVITY_FINISHED && rank_ == 0;
    return RefreshUntil(awaits_all ? kRefreshAtTheEnd : counts.steps);
  }
  bool GoesOn(wire::Activity, const StepCounts&, const wire::StepTotals&) const override {
    return false;
  }

 private:
  uint64_t next_step_;
};

}  // namespace

std::unique_ptr<StepPolicy> NewStepPolicy(const StepPolicy::Job& job) {
  if (job.options.mode == "sync" || job.local) return std::make_unique<SyncPolicy>(job);
  if (job.options.mode == "geo") return std::make_unique<GeoPolicy>(job);
  if (job.replayable) return std::make_unique<WorkQueuePolicy>(job);
  return std::make_unique<OwnPacePolicy>(job);
}

}  // namespace gradwire
