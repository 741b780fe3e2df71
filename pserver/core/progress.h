#pragma once

#include <map>
#include <optional>
#include <set>
#include <vector>

#include "common/base/status.h"
#include "proto/internal/pserver.pb.h"

namespace gradwire::pserver {

// How far a relaxed job has come on one pserver: the parts handed out and applied, and the reports
// that trainer 0 has not had yet.
class Progress {
 public:
  // `steps` are complete already.
  Progress(uint32_t trainers, uint64_t steps);

  // False for a claim that a later one has overtaken.
  absl::StatusOr<bool> Claim(uint32_t trainer, const v1::Claim& claim, v1::Answer& answer);
  // Hands out no part of a step that has not begun.
  void Stop();

  absl::Status CheckPart(uint64_t part) const;
  // Whether this is the first time that the part comes to a block, or to the tables as one more.
  bool FirstApplication(uint64_t part, size_t unit);
  // A trainer's step has ended, as an update or as a refresh.
  void Record(uint32_t trainer, const v1::Commit& commit);
  // It will make no more updates, so no step waits for its own.
  void Leave(uint32_t trainer) { trainers_[trainer].left = true; }
  bool HasLeft(uint32_t trainer) const { return trainers_[trainer].left; }
  // Its process is gone, and the parts that it may not have finished are free again.
  void Lose(uint32_t trainer);
  void Return(uint32_t trainer) { trainers_[trainer].left = false; }
  bool has_lost() const { return has_lost_; }

  // Whether a refresh has what it waits for.
  bool Satisfies(uint32_t trainer, const v1::Commit& refresh) const;
  // As in StepTotals, once this commit is applied too.
  uint64_t CompleteStepsWith(uint32_t trainer, const v1::Commit& commit) const;
  uint64_t updates() const { return updates_; }
  void MoveReportsTo(v1::StepTotals& totals);

 private:
  struct Trainer {
    uint64_t turn = 0;
    uint64_t part = 0;
    // Another pserver may lack any of these, until the trainer has gone on to a further step.
    std::set<uint64_t> held;
    std::optional<uint64_t> last_applied;
    // Its updates that name no part.
    uint64_t own_steps = 0;
    // The job's updates when its last step ended.
    uint64_t updates_seen = 0;
    bool left = false;
  };

  void MarkApplied(uint64_t part);
  bool IsApplied(uint64_t part) const {
    return part < std::prev(applied_.upper_bound(part))->second;
  }
  void Report(const v1::Commit& commit, uint64_t missed_updates);

  std::vector<Trainer> trainers_;
  uint64_t next_part_;
  std::set<uint64_t> free_parts_;
  std::optional<uint64_t> stop_after_;
  bool has_lost_ = false;
  // Where each run of applied parts begins and ends.
  std::map<uint64_t, uint64_t> applied_;
  // By part, of those that are applied to some units and not to all.
  std::map<uint64_t, std::vector<bool>> begun_;
  uint64_t updates_;
  v1::StepReport open_report_;
  std::vector<v1::StepReport> reports_;
};

}  // namespace gradwire::pserver
