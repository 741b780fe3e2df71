#pragma once

#include <map>
#include <optional>
#include <set>
#include <vector>

#include "common/base/status.h"
#include "common/plan/limits.h"
#include "proto/internal/pserver.pb.h"

namespace gradwire::pserver {

// How far a relaxed job has come on one replica: the parts that are handed out and applied, and the
// reports that the lead has not had yet. A part is one slice of one of the job's steps.
class WorkQueue {
 public:
  // `steps` are complete already.
  WorkQueue(uint32_t trainers, uint32_t parts_per_step, uint64_t steps);

  uint32_t parts_per_step() const { return parts_per_step_; }

  // Returns the trainer's part, or nothing for a claim that a later one has overtaken.
  absl::StatusOr<std::optional<uint64_t>> Claim(uint32_t trainer, const wire::Claim& claim);
  // The job's steps of which any part has been handed out, or that a trainer that counts its own
  // may have begun.
  uint64_t StepsBegun() const;
  uint64_t steps_done() const { return updates_ / parts_per_step_; }

  // An error if no honest trainer could be committing this part now.
  absl::Status CheckPart(uint64_t part) const;
  // Whether this is the first time that the part comes to a block, or to the tables as one more.
  bool FirstApplication(uint64_t part, size_t unit);
  // A trainer's step has ended, as an update or as a refresh.
  void Record(uint32_t trainer, const wire::Commit& commit);

  // The trainer will make no more updates, so no step waits for its own.
  void Leave(uint32_t trainer) { trainers_[trainer].left = true; }
  bool HasLeft(uint32_t trainer) const { return trainers_[trainer].left; }
  // The trainer's process is gone, and the parts that it may not have finished are free again.
  void Lose(uint32_t trainer);
  bool has_lost() const { return has_lost_; }
  // A trainer that has left or was lost takes part again.
  void Return(uint32_t trainer) { trainers_[trainer].left = false; }

  // Whether a refresh has what it waits for.
  bool Satisfies(uint32_t trainer, const wire::Commit& refresh) const;
  // What StepTotals.complete_steps will be once this commit is applied too.
  uint64_t CompleteStepsWith(uint32_t trainer, const wire::Commit& commit) const;
  void MoveReportsTo(wire::StepTotals& totals);

 private:
  struct Trainer {
    // The number of its last claim, and the part that it got.
    uint64_t claim = 0;
    uint64_t part = 0;
    // The parts that go back into the queue if it is lost. Another pserver may lack any of these,
    // until the trainer has gone on to a further step.
    std::set<uint64_t> held;
    std::optional<uint64_t> last_applied;
    // Counts its steps that name no part.
    uint64_t own_steps = 0;
    // The job's updates when its last step ended.
    uint64_t updates_seen = 0;
    bool left = false;
  };

  void MarkApplied(uint64_t part);
  bool IsApplied(uint64_t part) const {
    return part < std::prev(applied_.upper_bound(part))->second;
  }
  void Report(const wire::Commit& commit, uint64_t missed_updates);

  std::vector<Trainer> trainers_;
  uint32_t parts_per_step_;
  uint64_t next_part_;
  // The parts that have been given back or lost, and are handed out first.
  std::set<uint64_t> free_parts_;
  bool has_lost_ = false;
  // Where each run of applied parts begins and ends.
  std::map<uint64_t, uint64_t> applied_;
  // For each part that is applied to some units and not to all: the units that have had it.
  std::map<uint64_t, std::vector<bool>> begun_;
  uint64_t updates_;
  wire::StepReport open_report_;
  std::vector<wire::StepReport> reports_;
};

}  // namespace gradwire::pserver
