#include "pserver/core/work_queue.h"

#include <algorithm>

#include "common/job/commit.h"

namespace gradwire::pserver {
namespace {

constexpr size_t kMaxReports = 16'384;

void AddTo(wire::StepReport& sum, const wire::StepReport& more) {
  sum.set_step(more.step());
  sum.set_loss_sum(sum.loss_sum() + more.loss_sum());
  sum.set_samples(sum.samples() + more.samples());
  sum.set_staleness(std::max(sum.staleness(), more.staleness()));
  sum.set_updates(sum.updates() + more.updates());
  sum.set_missed_updates(sum.missed_updates() + more.missed_updates());
}

}  // namespace

WorkQueue::WorkQueue(uint32_t trainers, uint32_t parts_per_step, uint64_t steps)
    : trainers_(trainers, Trainer{.own_steps = steps, .updates_seen = steps * parts_per_step}),
      parts_per_step_(parts_per_step),
      next_part_(steps * parts_per_step),
      applied_{{0, next_part_}},
      updates_(next_part_) {}

absl::StatusOr<std::optional<uint64_t>> WorkQueue::Claim(uint32_t index, const wire::Claim& claim) {
  Trainer& trainer = trainers_[index];
  const uint64_t number = claim.number();
  if (number == 0 || number > trainer.claim + 1)
    return Invalid("claim ", number, " follows claim ", trainer.claim);
  if (number < trainer.claim) return std::nullopt;
  if (number == trainer.claim) return trainer.part;
  if (trainer.held.size() > 8) return Invalid("it holds too many parts");
  if (claim.has_returned() && trainer.held.erase(claim.returned()))
    free_parts_.insert(claim.returned());
  trainer.claim = number;
  trainer.part =
      free_parts_.empty() ? next_part_++ : free_parts_.extract(free_parts_.begin()).value();
  trainer.held.insert(trainer.part);
  return trainer.part;
}

uint64_t WorkQueue::StepsBegun() const {
  uint64_t steps = (next_part_ + parts_per_step_ - 1) / parts_per_step_;
  for (const Trainer& trainer : trainers_)
    steps = std::max(steps, trainer.own_steps + !trainer.left);
  return steps;
}

void WorkQueue::Lose(uint32_t index) {
  Trainer& trainer = trainers_[index];
  free_parts_.merge(trainer.held);
  trainer = {.own_steps = trainer.own_steps, .updates_seen = updates_, .left = true};
  has_lost_ = true;
}

bool WorkQueue::FirstApplication(uint64_t part, size_t unit) {
  if (IsApplied(part)) return false;
  std::vector<bool>& units = begun_[part];
  units.resize(std::max(units.size(), unit + 1));
  const bool first = !units[unit];
  units[unit] = true;
  return first;
}

bool WorkQueue::Satisfies(uint32_t index, const wire::Commit& refresh) const {
  if (refresh.refresh() != kRefreshAtTheEnd)
    return CompleteStepsWith(index, refresh) >= refresh.refresh();
  return std::all_of(trainers_.begin(), trainers_.end(), [](const Trainer& t) { return t.left; });
}

absl::Status WorkQueue::CheckPart(uint64_t part) const {
  const uint64_t end = std::prev(applied_.upper_bound(part))->second;
  // A trainer works on one part, and has claimed one more at most.
  if (part == UINT64_MAX || (part > end && applied_.size() > 4 * trainers_.size())) {
    return Invalid("too many parts before part ", part, " are missing");
  }
  return absl::OkStatus();
}

void WorkQueue::MarkApplied(uint64_t part) {
  begun_.erase(part);
  const auto next = applied_.upper_bound(part);
  auto run = std::prev(next);
  if (part > run->second) run = applied_.emplace(part, part).first;
  run->second = std::max(run->second, part + 1);
  if (next == applied_.end() || next->first != run->second) return;
  run->second = next->second;
  applied_.erase(next);
}

void WorkQueue::Record(uint32_t index, const wire::Commit& commit) {
  Trainer& trainer = trainers_[index];
  if (trainer.last_applied) trainer.held.erase(*std::exchange(trainer.last_applied, std::nullopt));
  if (commit.has_part()) trainer.last_applied = commit.part();
  if (AddsStep(commit) && !(commit.has_part() && IsApplied(commit.part()))) {
    if (commit.has_part()) {
      MarkApplied(commit.part());
    } else {
      ++trainer.own_steps;
    }
    Report(commit, updates_++ - trainer.updates_seen);
  }
  trainer.updates_seen = updates_;
}

void WorkQueue::Report(const wire::Commit& commit, uint64_t missed_updates) {
  wire::StepReport update;
  update.set_step(updates_ / parts_per_step_);
  update.set_loss_sum(commit.loss_sum());
  update.set_samples(commit.samples());
  update.set_staleness(commit.staleness());
  update.set_updates(1);
  update.set_missed_updates(missed_updates);
  AddTo(open_report_, update);
  if (updates_ % parts_per_step_ != 0) return;
  if (reports_.size() < kMaxReports) reports_.emplace_back();
  AddTo(reports_.back(), std::exchange(open_report_, {}));
}

uint64_t WorkQueue::CompleteStepsWith(uint32_t index, const wire::Commit& commit) const {
  if (commit.refresh() == kRefreshAtTheEnd)
    return std::ranges::max(trainers_, {}, &Trainer::own_steps).own_steps;
  const bool update = AddsStep(commit);
  uint64_t parts = applied_.begin()->second;
  if (update && commit.has_part() && commit.part() == parts) {
    const auto next = applied_.find(++parts);
    if (next != applied_.end()) parts = next->second;
  }
  uint64_t slowest = trainers_[index].own_steps + (update && !commit.has_part());
  for (size_t i = 0; i < trainers_.size(); ++i) {
    if (i != index && !trainers_[i].left) slowest = std::min(slowest, trainers_[i].own_steps);
  }
  return std::max(parts / parts_per_step_, slowest);
}

void WorkQueue::MoveReportsTo(wire::StepTotals& totals) {
  for (wire::StepReport& report : std::exchange(reports_, {}))
    *totals.add_reports() = std::move(report);
}

}  // namespace gradwire::pserver
