#pragma once

#include <map>

#include "trainer/executor/batch.h"
#include "trainer/ops/graph.h"

namespace gradwire {

// Works out which rows of the tables a batch needs. It shares nothing with the executor, so it can
// do that on another thread, while the batch before is trained.
class IdPreparer {
 public:
  // `program` is valid, and must outlive it.
  explicit IdPreparer(const v1::Program& program) : program_(program) {}

  absl::Status Prepare(Batch& batch);

 private:
  // Computes the ids that the lookups read, in the `words` of the graph's buffers.
  static absl::Status ComputeIds(Graph& graph, const Batch& batch);

  const v1::Program& program_;
  // By batch size.
  std::map<int64_t, Graph> graphs_;
};

}  // namespace gradwire
