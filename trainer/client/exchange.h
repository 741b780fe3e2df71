#pragma once

#include <optional>
#include <vector>

#include "common/base/payload.h"
#include "common/plan/codec.h"
#include "common/rows/buckets.h"
#include "trainer/client/parameter_store.h"

namespace gradwire {

// One trainer's view of the open step: what it has contributed, and what has come back. It knows
// pservers by position, and nothing of streams or time. Its first step is only the fetching of a
// version.
class Exchange {
 public:
  // Its envelope has a step but no generation.
  struct Message {
    uint32_t pserver = 0;
    v1::TrainerMessage header;
    Payload payload;
    // As in Frame.
    uint32_t turn = 0;
  };
  using Messages = std::vector<Message>;

  Exchange(v1::Plan plan, const std::vector<float*>& tensors);
  // Before all that follows. If `present`, the tensors hold that version already.
  void Begin(uint64_t version, bool present);

  // The first of these after a complete step opens the next.
  Messages Push(uint32_t tensor, const float* gradient, size_t ready);
  Messages PushRows(std::vector<Rows> gradients);
  Messages Commit(v1::Commit commit);

  // An error means that the pserver broke the protocol.
  absl::Status ReceiveValues(uint32_t pserver, uint64_t step, const v1::Values& values,
                             const Payload& payload);
  absl::StatusOr<Messages> ReceiveNorms(uint32_t pserver, uint64_t step,
                                        const v1::BlockNorms& norms);

  // All that a new stream must carry for the step to complete. With `everything`, what has come
  // from the shard does not count, since that may have been from another copy.
  Messages CatchUp(uint32_t pserver, bool everything);

  const v1::Plan& plan() const { return plan_; }
  uint64_t step() const { return step_; }
  // The blocks and totals that are still to come.
  size_t missing() const { return missing_; }
  bool complete() const { return missing_ == 0; }
  // The step's changed blocks that have come since the last call, in that order.
  std::vector<const v1::Block*> TakeArrivals() { return std::exchange(arrivals_, {}); }
  // Of a complete step.
  const v1::StepTotals& totals() const { return totals_; }

 private:
  struct Tensor {
    float* values = nullptr;
    // Its blocks' ids are [first_block, end_block).
    uint32_t first_block = 0;
    uint32_t end_block = 0;
    // In the open step.
    const float* gradient = nullptr;
    // How many of its blocks, from the first on, have their gradient.
    uint32_t pushed = 0;
    uint32_t revision = 0;
    bool absent = false;

    bool HasPushed(uint32_t id) const { return id < first_block + pushed; }
    bool whole() const { return gradient != nullptr && first_block + pushed == end_block; }
  };

  struct Shard {
    // Pushed, and waiting for company so that small tensors share a message.
    std::vector<uint32_t> unsent;
    size_t unsent_bytes = 0;
    bool has_totals = false;
    bool has_norms = false;
  };

  const v1::Block& BlockOf(uint32_t id) const { return plan_.trainer().blocks(id); }
  BlockCodec CodecOf(uint32_t id) const { return {plan_.pservers(0), BlockOf(id)}; }
  Place PlaceOf(uint32_t pserver) const { return {pserver, static_cast<uint32_t>(shards_.size())}; }
  void OpenStepIfComplete();
  Message& Add(uint32_t pserver, Messages& messages) const;
  void AddPushes(uint32_t pserver, const std::vector<uint32_t>& ids, Messages& messages) const;
  void AddRowPush(uint32_t pserver, Messages& messages) const;
  void AddGlobalNorm(uint32_t pserver, Messages& messages) const;
  void FlushPushes(Messages& messages);
  absl::Status CheckExpected(uint32_t pserver, uint32_t id) const;

  const v1::Plan plan_;
  std::vector<Tensor> tensors_;

  std::vector<Shard> shards_;
  uint64_t first_step_ = 0;
  uint64_t step_ = 0;
  std::optional<v1::Commit> commit_;
  // The tensors that have neither been pushed whole nor declared absent.
  size_t unsettled_ = 0;
  std::optional<std::vector<Rows>> row_gradients_;
  std::vector<const v1::Block*> arrivals_;
  // By block id.
  std::vector<bool> landed_;
  // The blocks', then the buckets'.
  std::vector<double> norms_;
  std::optional<double> global_norm_;
  size_t missing_ = 0;
  v1::StepTotals totals_;
};

}  // namespace gradwire
