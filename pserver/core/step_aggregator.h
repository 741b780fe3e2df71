#pragma once

#include <optional>
#include <vector>

#include "common/job/commit.h"
#include "pserver/storage/partition.h"

namespace gradwire::pserver {

// Collects the contributions to one open step of a partition. It records which slice has given
// what, and never a count, so repeats and the order of arrival change nothing. A sync job has one
// aggregator for all slices, and a relaxed job has one for each.
//
// A call that returns an error was given a malformed message, and has changed nothing.
class StepAggregator {
 public:
  // `owners` has the trainer of each slice from `first_slice` on. `partition` must outlive it.
  StepAggregator(const Partition& partition, uint32_t first_slice, std::vector<uint32_t> owners,
                 uint64_t step);

  uint64_t step() const { return step_; }
  const std::vector<uint32_t>& owners() const { return owners_; }
  // Forgets the open step's contributions, and opens the next.
  void OpenNextStep();

  // An error unless the slice is the trainer's. The calls below take only such slices.
  absl::Status CheckOwner(uint32_t slice, uint32_t trainer) const;
  // Returns the positions of the push's blocks.
  absl::StatusOr<std::vector<size_t>> AddPush(uint32_t slice, const wire::Push& push,
                                              const Payload& payload);
  absl::Status AddRows(uint32_t slice, const wire::PushRows& push, const Payload& payload);
  // Returns false for a repeat.
  absl::StatusOr<bool> AddCommit(uint32_t slice, const wire::Commit& commit);

  bool all_committed() const;
  // Whether the trainer has committed any slice.
  bool HasCommitted(uint32_t trainer) const;
  // Whether the trainer has committed all its slices, and sent all that it has committed to.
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
  const wire::Commit& lead() const { return slices_[lead_].commit; }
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

  struct Slice {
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
  absl::Status CheckCommit(const Slice& slice, const wire::Commit& commit) const;
  // Whether a commit promises a gradient for the block.
  bool Promises(const wire::Commit& commit, size_t block) const;
  uint32_t RevisionOf(const wire::Commit& commit, size_t block) const;
  // Whether a slice has committed, and has the gradient that it has promised for the block.
  bool IsReady(const Slice& slice, size_t block) const;
  float WeightOf(const Slice& slice) const { return slice.commit.weight() / weight_divisor_; }

  const Partition* partition_;
  uint32_t first_slice_;
  std::vector<uint32_t> owners_;
  uint64_t step_;
  std::vector<Slice> slices_;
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
