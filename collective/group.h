#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "absl/types/span.h"
#include "collective/array.h"

namespace gradwire::collective {

class Driver;
class Operation;

// A call that is under way. Until it is done, its arrays must not be changed or freed. Thread-safe.
class [[nodiscard]] Work {
 public:
  // Fails on every member, with INVALID_ARGUMENT, if their calls do not fit together; the group
  // stays usable. After any other error, such as a rank that has died, it does not.
  absl::StatusOr<Result> Wait() const;
  // Whether it is done, after waiting at most this long.
  bool WaitFor(absl::Duration timeout) const;
  // Makes it fail soon, on every member, unless it is done.
  void Cancel() const;

 private:
  friend class Group;
  Work(std::shared_ptr<Driver> driver, std::shared_ptr<Operation> operation)
      : driver_(std::move(driver)), operation_(std::move(operation)) {}

  std::shared_ptr<Driver> driver_;
  std::shared_ptr<Operation> operation_;
};

struct CallOptions {
  // Where the result goes, with its exact type and shape. Without it, memory is allocated. It may
  // be the input itself for Broadcast, Reduce and AllReduce, and otherwise must not overlap it.
  std::optional<Array> output;
  // Gathers and AllToAll: the members' inputs may differ in their first axis.
  bool ragged = false;
  // AllToAll: how many rows go to each member. By default equally many.
  std::vector<int64_t> splits;
  // Names the call in errors, and must be the same on every member.
  std::string label;
  // A root's note reaches every member's Result.
  std::string note;
};

// Ranks that make calls together, each the same calls in the same order. A group's calls run one
// after another, and those of different groups side by side. Roots and peers are ranks in the
// world. Results have the same bits on every member, in every run. Cheap to copy, and thread-safe.
class Group {
 public:
  // This process's position among `ranks()`.
  int rank() const { return position_; }
  int size() const { return ranks_.size(); }
  const std::vector<int>& ranks() const { return ranks_; }

  Work Barrier() const;
  // Only the root needs an input; the others learn the type and shape from it.
  Work Broadcast(std::optional<Array> input, int root, CallOptions options = {}) const;
  Work Reduce(Array input, ReduceOp op, int root, CallOptions options = {}) const;
  Work AllReduce(Array input, ReduceOp op, CallOptions options = {}) const;
  // Reduces these pieces of host memory as one array, where they lie. They must not overlap.
  Work AllReduceInPlace(DType type, const std::vector<absl::Span<char>>& pieces, ReduceOp op) const;

  // These join along the first axis, where a scalar counts as one row.
  Work Gather(Array input, int root, CallOptions options = {}) const;
  Work AllGather(Array input, CallOptions options = {}) const;

  // These split along the first axis.
  Work Scatter(std::optional<Array> input, int root, CallOptions options = {}) const;
  Work ReduceScatter(Array input, ReduceOp op, CallOptions options = {}) const;
  Work AllToAll(Array input, CallOptions options = {}) const;

  // Between two ranks, in order for each tag, and apart from the group's other calls. A Send is not
  // done until its Recv has been called.
  Work Send(Array input, int to, int tag = 0, CallOptions options = {}) const;
  Work Recv(int from, int tag = 0, CallOptions options = {}) const;

 private:
  friend class Communicator;
  Group(std::shared_ptr<Driver> driver, uint64_t id, std::vector<int> ranks);

  struct Call;
  Work Start(Call call, CallOptions options) const;
  Work StartBetween(int from, int to, int tag, std::optional<Array> input,
                    CallOptions options) const;

  std::shared_ptr<Driver> driver_;
  uint64_t id_;
  std::vector<int> ranks_;
  int position_;
};

}  // namespace gradwire::collective
