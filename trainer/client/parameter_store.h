#pragma once

#include <functional>

#include "common/base/status.h"
#include "proto/pserver.pb.h"

namespace gradwire {

// Keeps a trainer's tensors up to date, step by step. It writes into memory that the trainer gave
// it when it was made, one array for each tensor of the plan.
//
// A step is one Commit and a Push for each tensor that is not absent, in any order, and then
// AwaitStep. Once a tensor has both its Push and the Commit, it may be overwritten at any moment
// until AwaitStep returns. After an error every call that returns a status fails.
class ParameterStore {
 public:
  virtual ~ParameterStore() = default;

  // Waits until every trainer is there, and leaves trainer 0's values in the tensors.
  virtual absl::Status Start() = 0;
  // After Start: what each trainer gave as its address. Empty in a local job.
  virtual std::vector<std::string> Addresses() { return {}; }

  // `gradient` is not copied, and must stay as it is until AwaitStep returns. Before the Commit, a
  // second Push replaces the first. It may be called from another thread.
  virtual void Push(uint32_t tensor, const float* gradient) = 0;
  // The store fills in the revisions.
  virtual void Commit(v1::Commit commit) = 0;
  // Meanwhile it calls `on_block`, if that is set, with each block that has its new values.
  using OnBlock = std::function<void(const v1::Block&)>;
  virtual absl::StatusOr<v1::StepTotals> AwaitStep(const OnBlock& on_block) = 0;

  // Waits until every trainer has finished.
  virtual absl::Status Finish() = 0;
  // Tells the others that this trainer has failed.
  virtual void Abort(const absl::Status& cause) = 0;
};

}  // namespace gradwire
