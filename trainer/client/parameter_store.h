#pragma once

#include <functional>
#include <memory>
#include <optional>

#include "absl/time/time.h"
#include "common/checkpoint/source.h"
#include "common/rows/rows.h"
#include "proto/internal/pserver.pb.h"

namespace gradwire {

class ErrorFeedback;

// What a store is made with.
struct StoreContents {
  v1::Plan plan;
  // One array for each tensor of the plan, which the store keeps up to date.
  std::vector<float*> tensors;
  // What the tables start with, in their saved order. Only the lead's count, and they must stay
  // until Start returns.
  std::vector<Rows> rows;
  // A checkpoint of these comes before the values above.
  std::shared_ptr<CheckpointSource> checkpoints;
  // The folder of --table_dir, for a job with no pservers.
  std::string table_dir;
  // A store on the pservers sets this for its sessions, if the plan carries errors.
  std::shared_ptr<ErrorFeedback> feedback;
};

struct Request {
  uint32_t partition = 0;
  // The store fills in the id.
  wire::Request body;
  // It owns its memory.
  Payload payload;
};

struct Response {
  wire::Response body;
  Payload payload;
};

// The step after which the trainers have agreed to stop, or only to pause for a new roster.
struct LastStep {
  uint64_t step = 0;
  bool pauses = false;
};

// A read of rows that has begun. This base class is one whose rows are in place already.
class PendingRows {
 public:
  virtual ~PendingRows() = default;

  // Waits at most this long, and returns whether Finish now has no other process to wait for.
  virtual bool ArriveWithin(absl::Duration) { return true; }
  // Waits for the rows, and puts them in place. Call it once.
  virtual absl::Status Finish() { return absl::OkStatus(); }
};

// A model's partitions as one trainer sees them, in this process or on pservers. The Worker decides
// what each step is, and the store carries it out.
//
// A step is one Commit, and for each of the trainer's shares a Push for each tensor that is not
// absent and a PushRows if its commit says so. They come in any order, and AwaitStep follows. A
// commit that does no work needs no push. Once a block has its pushes and the Commit, it may be
// overwritten at any moment until AwaitStep returns. A `share` counts the trainer's own from 0.
// After an error every call that returns a status fails.
class ParameterStore {
 public:
  using OnBlock = std::function<void(const v1::Block&)>;

  virtual ~ParameterStore() = default;

  // The partitions to which the store's requests go. Those for a checkpoint always go to the job's.
  virtual const v1::Plan& plan() const = 0;

  // Waits until every trainer is there, and leaves the job's present values in the tensors.
  virtual absl::StatusOr<wire::ClusterView> Start() = 0;
  // Waits at most this long for the store to fail or its view to end, and says why it has.
  virtual absl::Status AwaitTrouble(absl::Duration patience) = 0;

  // Any thread may push. `gradient` is not copied, and must stay as it is until AwaitStep returns.
  // Only its first `ready` elements need be there yet, as when it is coming from a GPU; the tensor
  // has its Push once a call has them all. Before the Commit, a further Push replaces that one.
  virtual void Push(uint32_t share, uint32_t tensor, const float* gradient, size_t ready) = 0;
  // The gradients are in order of table, and must stay as they are until AwaitStep returns.
  virtual void PushRows(uint32_t share, std::vector<Rows> gradients) = 0;
  // There is one for each share. The store fills in the revisions and what the lead announces.
  virtual void Commit(std::vector<wire::Commit> commits) = 0;
  // Meanwhile it calls `on_block`, if that is set, with each block that has got new values. It may
  // leave out those that stay as they were.
  virtual absl::StatusOr<wire::StepTotals> AwaitStep(const OnBlock& on_block) = 0;
  // A part of that wait, which ends once there is any new block. It returns false if there are no
  // more to wait for but through AwaitStep. A block that has come stays as it is in this step.
  virtual absl::StatusOr<bool> AwaitBlocks(const OnBlock&) { return false; }
  // Waits at most this long, and returns whether AwaitStep now has no other process to wait for.
  virtual bool StepEndsWithin(absl::Duration) { return true; }
  virtual std::optional<LastStep> last_step() = 0;
  // The step of the last checkpoint that a commit of this view has asked for, or 0. A trainer
  // learns of it before it can begin a later step.
  virtual uint64_t requested_checkpoint() = 0;

  // These are for the time between two steps. The exceptions are await_written, and in a relaxed
  // job claims and reads of rows, which another thread may make at any time.

  // The queries are in order of table.
  virtual absl::Status ReadRows(absl::Span<const RowQuery> queries, bool training) = 0;
  // Like ReadRows, but waits for no other process. The queries' memory must stay until the read has
  // finished, which it must before the store resumes.
  virtual absl::StatusOr<std::unique_ptr<PendingRows>> BeginReadRows(
      absl::Span<const RowQuery> queries, bool training) {
    GW_RETURN_IF_ERROR(ReadRows(queries, training));
    return std::make_unique<PendingRows>();
  }
  // Has the rows that are on disk come into memory, for the next ReadRows. It changes no result,
  // ignores the queries' `values`, and may come during a step, but only in a sync job.
  virtual absl::Status PrefetchRows(absl::Span<const RowQuery> queries) = 0;
  // Waits for the responses, which are in the order of the requests.
  virtual absl::StatusOr<std::vector<Response>> Send(std::vector<Request> requests) = 0;

  // Whether the store has state that no pserver has, without which a job cannot go on exactly.
  virtual bool has_local_state() const { return false; }
  // Returns that state, which must be read before the next commit.
  virtual absl::StatusOr<PageSource> LocalState() { return PagesOf({}); }
  // Follows Start, with the pages of the view's checkpoint, or with null if that has none.
  virtual absl::Status RestoreLocalState(const PageSource&) { return absl::OkStatus(); }
  // Returns once every trainer has called it after the same step, and no update is under way. It
  // changes no result. A store whose every step does that already has nothing to do.
  virtual absl::Status Meet() { return absl::OkStatus(); }

  // Follows a last step that pauses, at which the job has made `steps`. It waits for the next
  // roster's view, which goes on from the same state. kLeft means that this trainer is not in it.
  virtual absl::StatusOr<wire::ClusterView> Resume(uint64_t /*steps*/) {
    return absl::UnimplementedError("this job never pauses");
  }
  // After the view has ended, updates the store's SessionOptions with what the next should know.
  virtual void FollowRedirect() {}

  // Waits until every trainer has finished.
  virtual absl::Status Finish() = 0;
  // Tells the others that this trainer has failed, unless the cause is that its view has ended.
  virtual void Abort(const absl::Status& cause) = 0;
};

}  // namespace gradwire
