#pragma once

#include <functional>
#include <vector>

#include "trainer/data/open.h"
#include "trainer/executor/executor.h"

namespace gradwire {

SampleSpec SampleSpecOf(const Graph& graph);

// Reads rows straight into an executor's inputs.
class BatchLoader {
 public:
  explicit BatchLoader(Executor& executor);

  // Reads row `row_of(i)` as sample i for each i below `count`, and returns their labels, which
  // are in range and stay valid until the next call.
  absl::StatusOr<absl::Span<const int64_t>> Load(const DataSource& data, int64_t count,
                                                 const std::function<int64_t(int64_t)>& row_of);

  // The source's own fingerprint, or else one of a few of its rows.
  absl::StatusOr<uint64_t> FingerprintOf(const DataSource& data);

 private:
  Executor& executor_;
  const SampleSpec spec_;
  // Those of the sample that was read last.
  std::vector<absl::Span<float>> inputs_;
  std::vector<int64_t> labels_;
};

}  // namespace gradwire
