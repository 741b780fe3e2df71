#pragma once

#include <memory>
#include <optional>

#include "common/job/job_options.h"
#include "common/job/shares.h"
#include "trainer/client/parameter_store.h"

namespace gradwire {

// One trainer's work for one of the job's steps.
struct Part {
  // Counts the job's parts from 0. In sync mode the parts of a step have the same index.
  uint64_t index = 0;
  // The step, from 1, and the part's slices of that step's batch.
  uint64_t step = 0;
  SliceRun slices;
};

// How far a trainer has come.
struct StepCounts {
  // The steps that it counts: the job's, or its own where each trainer sets its own pace.
  uint64_t steps = 0;
  // The job's steps that are complete in its weights.
  uint64_t complete_steps = 0;
  // The step at which the job ends, or has agreed to stop. It is UINT64_MAX if there is none.
  uint64_t last_step = UINT64_MAX;
  // A checkpoint is due, and the trainers have not met since.
  bool checkpoint_needs_meeting = false;
};

// What differs between the modes in a trainer's steps. The Worker asks it, and does the rest.
// To add a mode, add a subclass in step_policy.cc, and choose it in NewStepPolicy.
class StepPolicy {
 public:
  struct Job {
    const JobOptions& options;
    const wire::ClusterView& view;
    uint32_t rank = 0;
    // The job has no pservers.
    bool local = false;
    // Any trainer can train any part, since a part's data follows from its index.
    bool replayable = false;
    // The trainers' stores have state of their own, which each saves for a checkpoint.
    bool has_local_state = false;
  };

  virtual ~StepPolicy() = default;

  // Whether all trainers count the same steps, and so stop and take checkpoints after the same one.
  virtual bool lockstep() const = 0;
  // Whether, beyond that, each step is one update from all their gradients.
  virtual bool merges_gradients() const { return false; }
  // The slices of each of this trainer's shares of a part, counted as in Part::slices.
  virtual std::vector<SliceRun> SharesOf(const Part& part) const { return {part.slices}; }
  // The index of the part that this trainer takes next. It may be beyond the job's end.
  virtual absl::StatusOr<uint64_t> TakePart(ParameterStore& store) = 0;
  // The part that was taken last will not be trained, so another trainer may have it.
  virtual void GiveBack() {}
  virtual Part PartAt(uint64_t index) const = 0;

  // How many of the job's steps must be complete in the weights before a part of `step` begins.
  virtual uint64_t StepsNeededFor(uint64_t /*step*/) const { return 0; }
  // Adds what the pservers must know of a part to its commit.
  virtual void Label(const Part& /*part*/, const StepCounts& /*counts*/,
                     wire::Commit& /*commit*/) const {}
  // The trainer's steps once a commit has had these totals.
  virtual uint64_t StepsAfter(const StepCounts& /*counts*/, const wire::Commit& /*commit*/,
                              const wire::StepTotals& totals) const {
    return totals.complete_steps();
  }

  // The commit with which a trainer that has no work waits for the others, or nothing if it need
  // not wait.
  virtual std::optional<wire::Commit> IdleCommit(wire::Activity activity,
                                                 const StepCounts& counts) const = 0;
  // The commit whose round tells the lead that all have saved their files of the last checkpoint,
  // or nothing if it need not wait for that.
  virtual std::optional<wire::Commit> LastCommit() const { return std::nullopt; }
  // Whether the job has more work after such a commit has had these totals.
  virtual bool GoesOn(wire::Activity activity, const StepCounts& counts,
                      const wire::StepTotals& totals) const = 0;
};

std::unique_ptr<StepPolicy> NewStepPolicy(const StepPolicy::Job& job);

}  // namespace gradwire
