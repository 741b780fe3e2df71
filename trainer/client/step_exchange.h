#pragma once

#include <optional>
#include <vector>

#include "common/base/payload.h"
#include "common/job/shares.h"
#include "common/plan/codec.h"
#include "common/rows/buckets.h"
#include "common/transport/frame.h"
#include "trainer/client/parameter_store.h"

namespace gradwire {

// One trainer's side of the open step: what it has contributed, and what has come back. It knows
// partitions by number, and nothing of replicas, streams or time. Its first step is only the
// fetching of a version.
class StepExchange {
 public:
  // Less than this waits for further gradients, unless no more are to come.
  static constexpr size_t kFlushBytes = 64 << 10;

  // A message for every replica of a partition. Its envelope has no generation yet.
  struct Message {
    uint32_t partition = 0;
    wire::TrainerMessage header;
    Payload payload;
    // Its Frame::turn.
    uint32_t turn = 0;
  };
  using Messages = std::vector<Message>;

  // `contents` must outlive it.
  explicit StepExchange(const StoreContents& contents);
  // Call this first. If `present`, the tensors hold the view's version as any trainer gets it.
  void Begin(uint64_t version, const OwnShares& shares, bool present);

  // The first of these after a complete step opens the next. A `share` counts this trainer's own.
  // A commit that has an exchange must come before the pushes.
  Messages Push(uint32_t share, uint32_t tensor, const float* gradient, size_t ready);
  Messages PushRows(uint32_t share, std::vector<Rows> gradients);
  Messages Commit(std::vector<wire::Commit> commits);

  // Returns where in the tensors a Values message's payload belongs. Returns nothing unless the
  // payload can be put there as it is, and all of it is awaited. ReceiveValues must still follow.
  std::optional<Destination> PlaceValues(uint32_t partition, uint64_t step,
                                         const wire::Values& values, size_t bytes) const;
  // An error means that the pserver broke the protocol.
  absl::Status ReceiveValues(uint32_t partition, uint64_t step, const wire::Values& values,
                             const Payload& payload);
  absl::StatusOr<Messages> ReceiveNorms(uint32_t partition, uint64_t step,
                                        const wire::BlockNorms& norms);

  // All that a new stream must carry for the step to complete. With `everything`, what has come
  // from the partition does not count, since that may have been from another replica.
  Messages CatchUp(uint32_t partition, bool everything);

  uint64_t step() const { return step_; }
  // The step that errors name, which leaves out a sync job's earlier rounds that added no step.
  uint64_t job_step() const { return step_ - uncounted_; }
  // The blocks and totals that are still to come.
  size_t missing() const { return missing_; }
  bool complete() const { return missing_ == 0; }
  // The step's changed blocks that have come since the last call, in that order.
  std::vector<const v1::Block*> TakeArrivals() { return std::exchange(arrivals_, {}); }
  // In mode geo: the new values of the rows that a complete step has updated, by partition.
  std::vector<OwnedRows> TakeUpdatedRows() { return std::exchange(updated_rows_, {}); }
  // The totals of a step that is complete.
  const wire::StepTotals& totals() const { return totals_; }

 private:
  struct Tensor {
    float* values = nullptr;
    // Its blocks' ids are [first_block, end_block).
    uint32_t first_block = 0;
    uint32_t end_block = 0;
  };

  // A tensor's gradient in one share of the open step.
  struct Gradient {
    const float* values = nullptr;
    // The tensor's blocks before this id have their gradient.
    uint32_t pushed_end = 0;
    bool whole = false;
    uint32_t revision = 0;
    bool absent = false;
  };

  // The blocks that have been pushed and wait for more, so that small tensors share a message.
  struct Unsent {
    std::vector<uint32_t> blocks;
    size_t bytes = 0;
  };

  // One share's part in the open step.
  struct Contribution {
    // Among all the step's shares.
    uint32_t number = 0;
    // By tensor, and by partition.
    std::vector<Gradient> gradients;
    std::vector<Unsent> unsent;
    // The tensors that have neither been pushed whole nor declared absent.
    size_t unsettled = 0;
    std::optional<wire::Commit> commit;
    std::optional<std::vector<Rows>> rows;
  };

  struct PartitionState {
    bool has_totals = false;
    bool has_norms = false;
  };

  const v1::Block& BlockOf(uint32_t id) const { return plan_.trainer().blocks(id); }
  BlockCodec CodecOf(uint32_t id) const { return {plan_.pservers(0), BlockOf(id)}; }
  // The codec of a block in this message.
  BlockCodec CodecOf(uint32_t id, const wire::Values& values) const {
    return values.changes() ? CodecOf(id) : BlockCodec::ForWeights(plan_.pservers(0), BlockOf(id));
  }
  // Whether the share may have a gradient for the block, as far as is known.
  bool MayGive(const Contribution& given, uint32_t id) const;
  void OpenStepIfComplete();
  bool has_committed() const { return contributions_[0].commit.has_value(); }
  Message& Add(uint32_t partition, Messages& messages, uint32_t share = 0) const;
  void AddPushes(const Contribution& given, uint32_t partition, const std::vector<uint32_t>& ids,
                 Messages& messages) const;
  void AddCommit(const Contribution& given, uint32_t partition, Messages& messages) const;
  void AddRowPush(const Contribution& given, uint32_t partition, Messages& messages) const;
  void AddGlobalNorm(uint32_t partition, Messages& messages) const;
  void FlushPushes(Contribution& given, Messages& messages);
  void TakeTotals(uint32_t partition, const wire::StepTotals& totals);
  absl::Status CheckValues(uint32_t partition, uint64_t step, const wire::Values& values,
                           size_t payload_bytes) const;
  absl::Status CheckExpected(uint32_t partition, uint32_t id) const;

  const v1::Plan& plan_;
  // Null unless the plan carries errors.
  ErrorFeedback* const feedback_;
  std::vector<Tensor> tensors_;

  std::vector<PartitionState> partitions_;
  size_t model_bytes_ = 0;
  uint64_t first_step_ = 0;
  uint64_t step_ = 0;
  uint64_t uncounted_ = 0;
  std::vector<Contribution> contributions_;
  std::vector<const v1::Block*> arrivals_;
  std::vector<OwnedRows> updated_rows_;
  // By block id: whether its new values have come.
  std::vector<bool> landed_;
  // The sum of squares of each block, and then of each bucket of each table.
  std::vector<double> norms_;
  std::optional<double> global_norm_;
  size_t missing_ = 0;
  wire::StepTotals totals_;
};

}  // namespace gradwire
