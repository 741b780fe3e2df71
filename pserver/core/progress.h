#pragma once

#include <map>
#include <optional>
#include <vector>

#include "common/base/status.h"
#include "proto/pserver.pb.h"

namespace gradwire::pserver {

// How far a relaxed job has come on one pserver: the parts handed out and applied, and the reports
// that trainer 0 has not had yet.
class Progress {
 public:
  explicit Progress(uint32_t trainers) : trainers_(trainers) {}

  // Nothing for a claim that a later one has overtaken.
  absl::StatusOr<std::optional<uint64_t>> Claim(uint32_t trainer, uint64_t turn);

  absl::Status CheckPart(uint64_t part) const;
  // A trainer's step has ended, as an update or as a refresh.
  void Record(uint32_t trainer, const v1::Commit& commit);
  // It will make no more updates, so no step waits for its own.
  void Leave(uint32_t trainer) { trainers_[trainer].left = true; }
  bool HasLeft(uint32_t trainer) const { return trainers_[trainer].left; }

  // As in StepTotals, once this commit is applied too.
  uint64_t CompleteStepsWith(uint32_t trainer, const v1::Commit& commit) const;
  uint64_t updates() const { return updates_; }
  void MoveReportsTo(v1::StepTotals& totals);

 private:
  struct Trainer {
    uint64_t turn = 0;
    uint64_t part = 0;
    // Its updates that name no part.
    uint64_t own_steps = 0;
    // The job's updates when its last step ended.
    uint64_t updates_seen = 0;
    bool left = false;
  };

  void MarkApplied(uint64_t part);
  void Report(const v1::Commit& commit, uint64_t missed_updates);

  std::vector<Trainer> trainers_;
  uint64_t next_part_ = 0;
  // Where each run of applied parts begins and ends.
  std::map<uint64_t, uint64_t> applied_ = {{0, 0}};
  uint64_t updates_ = 0;
  v1::StepReport open_report_;
  std::vector<v1::StepReport> reports_;
};

}  // namespace gradwire::pserver
