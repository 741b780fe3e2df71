#pragma once

#include <optional>
#include <vector>

#include "common/job/commit.h"
#include "common/job/shares.h"
#include "pserver/storage/partition.h"

namespace gradwire::pserver {

// Collects the contributions to one open step of a partition. It records which share has given
// what, and never a count, so repeats and the order of arrival change nothing. A sync job has one
// aggregator for all shares, and a relaxed job has one for each.
//
// Calls know a trainer by its rank, and errors name it by its id. A call that returns an error was
// given a malformed message, and has changed nothing.
class StepAggregator {
 public:
  // `shares` are numbered from `first_share` on, and are added as the tree below `root` says.
  // `partition` must outlive it.
  StepAggregator(const Partition& partition, uint32_t first_share, std::vector<Share> shares,
                 SliceRun root, uint64_t step);

  uint64_t step() const { return step_; }
  const std::vector<Share>& shares() const { return shares_; }
  SliceRun root() const { return root_; }
  // Forgets the open step's contributions, and opens the next.
  void OpenNextStep();

  // An error unless the share is the trainer's. The calls below take only such shares.
  absl::Status CheckOwner(uint32_t share, uint32_t trainer) const;
  // Returns the positions of the push's blocks.
  absl::StatusOr<std::vector<size_t>> AddPush(uint32_t share, const wire::Push& push,
                                              const Payload& payload);
  absl::Status AddRows(uint32_t share, const wire::PushRows& push, const Payload& payload);
  // Returns false for a repeat.
  absl::StatusOr<bool> AddCommit(uint32_t share, const wire::Commit& commit);

  bool all_committed() const;
  // Whether the trainer has committed any share.
  bool HasCommitted(uint32_t trainer) const;
  // Whether the trainer has committed all its shares, and sent all that it has committed to.
  bool HasAllOf(uint32_t trainer) const;

  // The rest is for a step that all have committed, and Tally comes first.

  // Decides whether the round is postponed, and adds up the commits' figures if it is not. An error
  // if they disagree on how to update, which names `job_step`.
  absl::StatusOr<wire::StepTotals> Tally(uint64_t job_step);
  // Whether the round has gradients to apply: somebody works, and it is not postponed.
  bool applies() const { return applies_; }
  // Whether it needs their norm.
  bool measures() const { return measures_; }
  // Whether the merged gradient is to be kept after the update.
  bool keeps_gradient() const { return keeps_gradient_; }
  // The commit that says how to update: the first that works, or else the first.
  const wire::Commit& lead() const { return contributions_[lead_].commit; }
  // Returns those of the blocks that have just become complete. They take no further push.
  std::vector<size_t> SealReady(const std::vector<size_t>& blocks);
  // A sealed block's gradients that are to be applied, in order of slice. With `release`, the
  // aggregator lets go of them.
  std::vector<BlockUpdate::Gradient> GradientsOf(size_t block, bool release);
  // The same for the tables, or nothing while some that were promised are still to come.
  std::optional<std::vector<RowContribution>> RowContributions() const;

  // An error names what should be true of its state and is not.
  absl::Status CheckInvariants() const;

 private:
  struct Gradient {
    ConstFloats values;
    uint32_t revision = 0;
  };

  struct Contribution {
    bool committed = false;
    // Its `absent` is sorted.
    wire::Commit commit;
    // By block.
    std::vector<Gradient> gradients;
    std::optional<std::vector<OwnedRows>> rows;
  };

  // Takes a block's gradient from a payload of `payload_bytes`, with no copy if that can be done.
  absl::StatusOr<ConstFloats> TakeGradient(const v1::Block& block, PayloadReader& reader,
                                           size_t payload_bytes) const;
  bool IsPostponed() const;
  // Sets the totals' steps, activity and reports, in mode geo.
  void TallyExchanges(wire::StepTotals& totals) const;
  absl::Status CheckCommit(const Contribution& given, const wire::Commit& commit) const;
  // Whether a commit promises a gradient for the block.
  bool Promises(const wire::Commit& commit, size_t block) const;
  uint32_t RevisionOf(const wire::Commit& commit, size_t block) const;
  // Whether a share has committed, and has the gradient that it has promised for the block.
  bool IsReady(const Contribution& given, size_t block) const;
  float WeightOf(const Contribution& given) const {
    return given.commit.weight() / weight_divisor_;
  }

  const Partition* partition_;
  uint32_t first_share_;
  std::vector<Share> shares_;
  SliceRun root_;
  uint64_t step_;
  std::vector<Contribution> contributions_;
  std::vector<bool> sealed_;
  size_t lead_ = 0;
  bool applies_ = false;
  bool measures_ = false;
  bool keeps_gradient_ = false;
  double weight_divisor_ = 1;
};

// The positions in a partition of the blocks with these ids. An error if one is not there.
absl::StatusOr<std::vector<size_t>> LocateBlocks(
    const v1::PserverProgram& program, const google::protobuf::RepeatedField<uint32_t>& ids);

}  // namespace gradwire::pserver
