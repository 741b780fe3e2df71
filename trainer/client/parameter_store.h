#pragma once

#include <algorithm>
#include <functional>
#include <memory>
#include <optional>

#include "absl/time/time.h"
#include "common/base/payload.h"
#include "common/base/status.h"
#include "common/rows/buckets.h"
#include "common/rows/rows.h"
#include "proto/internal/pserver.pb.h"
#include "trainer/client/origins.h"

namespace gradwire {

// What a store is made with.
struct StoreContents {
  v1::Plan plan;
  // One array for each tensor of the plan.
  std::vector<float*> tensors;
  // What the tables start with, in their saved order. Only trainer 0's count, and they must stay
  // until Start returns.
  std::vector<Rows> rows;
  // It may be null. Its checkpoints come before the values above.
  std::shared_ptr<Origins> origins;
};

// The outcomes of a store that are no failure of the job. Another store may rejoin it, unless it
// has finished without this one.
inline bool IsRoundOver(const absl::Status& status) { return absl::IsDataLoss(status); }
inline bool HasMissedTheEnd(const absl::Status& status) { return absl::IsOutOfRange(status); }

// As for LocatePage.
inline absl::StatusOr<uint32_t> ShardOf(const v1::Plan& plan, const v1::StatePage& page,
                                        const Payload* payload) {
  if (page.has_rows())
    return Place::Of(page.rows().table(), page.rows().bucket(), plan.pservers_size()).pserver;
  GW_ASSIGN_OR_RETURN(const size_t id, LocatePage(plan.trainer().blocks(), page.tensor(), payload));
  return plan.trainer().blocks(id).pserver();
}

// How many of a relaxed job's steps must be complete in the weights for a part of `step`.
inline uint64_t StepsNeededFor(uint64_t step, uint64_t staleness) {
  return step - 1 - std::min(step - 1, staleness);
}

// Keeps a trainer's tensors up to date, step by step. It writes into memory that the trainer gave
// it when it was made, one array for each tensor of the plan.
//
// A step is one Commit, a Push for each tensor that is not absent, and a PushRows if the commit
// says so, in any order, and then AwaitStep. Once a block has both its Push and the Commit, it may
// be overwritten at any moment until AwaitStep returns. After an error every call that returns a
// status fails.
class ParameterStore {
 public:
  virtual ~ParameterStore() = default;

  // Waits until every trainer is there, and leaves the job's present values in the tensors.
  virtual absl::Status Start() = 0;
  // After Start.
  struct Round {
    uint64_t generation = 0;
    v1::Started started;
  };
  virtual Round round() = 0;
  // Waits at most this long for the store to fail or its round to end, and says why it has.
  virtual absl::Status AwaitTrouble(absl::Duration patience) = 0;

  // `gradient` is not copied, and must stay as it is until AwaitStep returns. Before the Commit, a
  // second Push replaces the first. It may be called from another thread.
  void Push(uint32_t tensor, const float* gradient) { PushPart(tensor, gradient, SIZE_MAX); }
  // A Push in parts, for a gradient that is still coming from a GPU. Its first `ready` elements are
  // there, and the blocks among them leave. The tensor has its Push once they are all ready.
  virtual void PushPart(uint32_t tensor, const float* gradient, size_t ready) = 0;
  // In order of table. They must stay as they are until AwaitStep returns.
  virtual void PushRows(std::vector<Rows> gradients) = 0;
  // The store fills in the revisions.
  virtual void Commit(v1::Commit commit) = 0;
  // Meanwhile it calls `on_block`, if that is set, with each block that has got new values. It may
  // leave out those that stay as they were.
  using OnBlock = std::function<void(const v1::Block&)>;
  virtual absl::StatusOr<v1::StepTotals> AwaitStep(const OnBlock& on_block) = 0;
  // A part of that wait, which ends once there is any new block. It returns false if there are no
  // more to wait for but through AwaitStep. A block that has come stays as it is in this step.
  virtual absl::StatusOr<bool> AwaitBlocks(const OnBlock&) { return false; }

  // These are for the time between two steps, except that in a relaxed job another thread may read
  // rows at any time. The queries are in order of table.
  virtual absl::Status ReadRows(absl::Span<const RowQuery> queries, bool training) = 0;
  virtual absl::StatusOr<OwnedRows> ScanRows(const RowScan& scan) = 0;
  // By pserver, and then by table.
  virtual absl::StatusOr<std::vector<std::vector<v1::TableCount>>> CountRows() = 0;
  // As in v1::Question, for a block or a bucket that the plan has. A write owns its payload.
  virtual absl::StatusOr<Payload> ReadState(v1::StatePage& page) = 0;
  virtual absl::Status WriteState(const v1::StatePage& page, Payload payload) = 0;

  // The next part of a relaxed job. One thread may call it, at any time. The store fills in the
  // turn.
  virtual absl::StatusOr<v1::Answer> Claim(v1::Claim claim) = 0;

  // As in v1::Question, for a job whose origins have a folder. Another thread may wait for the
  // files. There are none if a pserver that was writing has been replaced.
  virtual absl::Status Snapshot(uint64_t steps) = 0;
  virtual absl::StatusOr<std::vector<v1::CheckpointFile>> AwaitWritten(uint64_t steps) = 0;

  // Waits until every trainer has finished.
  virtual absl::Status Finish() = 0;
  // Tells the others that this trainer has failed, unless the cause IsRoundOver.
  virtual void Abort(const absl::Status& cause) = 0;
};

}  // namespace gradwire
