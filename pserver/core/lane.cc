#include "pserver/core/lane.h"

#include <algorithm>

#include "common/base/report.h"

namespace gradwire::pserver {

bool IsAbsent(const v1::Commit& commit, uint32_t tensor) {
  return !Works(commit) ||
         std::binary_search(commit.absent().begin(), commit.absent().end(), tensor);
}

uint32_t RevisionOf(const v1::Commit& commit, uint32_t tensor) {
  const auto found = commit.revisions().find(tensor);
  return found == commit.revisions().end() ? 0 : found->second;
}

Lane::Lane(uint32_t first, uint32_t size, size_t block_count)
    : first(first), size(size), blocks(block_count, Block{std::vector<Contribution>(size)}) {
  OpenNextStep();
}

void Lane::OpenNextStep() {
  previous = {.step = open.step,
              .totals = std::move(open.totals),
              .norms = std::move(open.norms),
              .norms_published = open.norms_published};
  open = {.step = previous.step + 1};
  open.commits.resize(size);
  open.rows.resize(size);
  for (Block& block : blocks) {
    block.sealed = false;
    block.writer = UINT32_MAX;
  }
}

void Lane::Rewind(uint64_t version) {
  GW_CHECK(busy == 0);
  for (Block& block : blocks)
    block = {.contributions = std::vector<Contribution>(size), .version = version};
  open = {.step = version};
  OpenNextStep();
}

absl::Status Lane::CheckNotAhead(uint64_t step) const {
  if (step <= open.step) return absl::OkStatus();
  return Invalid("it is for step ", step, " while step ", open.step, " is open");
}

absl::Status Lane::Tally() {
  const auto least =
      std::min_element(open.commits.begin(), open.commits.end(),
                       [](const auto& a, const auto& b) { return a->activity() < b->activity(); });
  const uint32_t leader = least - open.commits.begin();
  const v1::Hyperparameters& agreed = (*least)->hyperparameters();
  const std::string expected = agreed.SerializeAsString();
  v1::StepTotals& totals = open.totals;
  for (uint32_t member = leader; member < size; ++member) {
    const v1::Commit& commit = *open.commits[member];
    if (!Works(commit)) continue;
    if (member > leader && commit.hyperparameters().SerializeAsString() != expected) {
      return Refused("the trainers disagree at step ", open.step, ": trainer ", leader, " has {",
                     Printable(agreed.ShortDebugString()), "} but trainer ", member, " has {",
                     Printable(commit.hyperparameters().ShortDebugString()), "}");
    }
    totals.set_weight(totals.weight() + commit.weight());
    totals.set_loss_sum(totals.loss_sum() + commit.loss_sum());
    totals.set_samples(totals.samples() + commit.samples());
    totals.set_busy_seconds(std::max(totals.busy_seconds(), commit.busy_seconds()));
  }
  for (const std::optional<v1::Commit>& commit : open.commits)
    totals.set_stop(totals.stop() || commit->stop());
  *totals.mutable_revivals() = open.commits[0]->revivals();
  totals.set_activity((*least)->activity());
  open.works = Works(**least);
  open.hyperparameters = &agreed;
  if (agreed.average() && totals.weight() > 0) open.weight_divisor = totals.weight();
  return absl::OkStatus();
}

bool Lane::IsComplete(size_t index, uint32_t tensor) const {
  for (uint32_t member = 0; member < size; ++member) {
    const v1::Commit& commit = *open.commits[member];
    const Contribution& given = blocks[index].contributions[member];
    if (!IsAbsent(commit, tensor) &&
        (!given.values || given.revision != RevisionOf(commit, tensor))) {
      return false;
    }
  }
  return true;
}

bool Lane::HasAllOf(uint32_t member, const v1::PserverProgram& program) const {
  const std::optional<v1::Commit>& commit = open.commits[member];
  if (!commit || (commit->rows() && !open.rows[member])) return false;
  for (size_t i = 0; i < blocks.size(); ++i) {
    if (!blocks[i].sealed && !blocks[i].contributions[member].values &&
        !IsAbsent(*commit, program.blocks(i).tensor()))
      return false;
  }
  return true;
}

}  // namespace gradwire::pserver
