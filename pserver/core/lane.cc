#include "pserver/core/lane.h"

#include <algorithm>

#include "common/base/report.h"

namespace gradwire::pserver {

bool IsAbsent(const v1::Commit& commit, uint32_t tensor) {
  return commit.has_refresh() ||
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
  for (Block& block : blocks) block.sealed = false;
}

absl::Status Lane::CheckNotAhead(uint64_t step) const {
  if (step <= open.step) return absl::OkStatus();
  return Invalid("it is for step ", step, " while step ", open.step, " is open");
}

absl::Status Lane::Tally() {
  const v1::Hyperparameters& agreed = open.commits[0]->hyperparameters();
  const std::string expected = agreed.SerializeAsString();
  double weights = 0;
  for (uint32_t member = 0; member < size; ++member) {
    const v1::Commit& commit = *open.commits[member];
    if (member > 0 && commit.hyperparameters().SerializeAsString() != expected) {
      return Refused("the trainers disagree at step ", open.step, ": trainer 0 has {",
                     Printable(agreed.ShortDebugString()), "} but trainer ", member, " has {",
                     Printable(commit.hyperparameters().ShortDebugString()), "}");
    }
    weights += commit.weight();
    open.totals.set_loss_sum(open.totals.loss_sum() + commit.loss_sum());
    open.totals.set_samples(open.totals.samples() + commit.samples());
  }
  open.hyperparameters = &agreed;
  if (agreed.average() && weights > 0) open.weight_divisor = weights;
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

}  // namespace gradwire::pserver
