#pragma once

#include <functional>
#include <future>

#include "common/base/thread_pool.h"
#include "trainer/data/sample_spec.h"
#include "trainer/executor/executor.h"

namespace gradwire {

// Reads each batch on a thread of its own, while the one before is in use.
class BatchLoader {
 public:
  // Sets the `step` and the `rows` of batch `index`.
  using Choose = std::function<void(int64_t index, Batch& batch)>;

  // It gives `count` batches. `spec` and `data` must outlive it.
  static absl::StatusOr<std::unique_ptr<BatchLoader>> Start(Executor& executor,
                                                            const SampleSpec& spec,
                                                            const DataSource& data, int64_t count,
                                                            Choose choose);

  // Valid until the next call.
  absl::StatusOr<const Batch*> Next();

 private:
  BatchLoader(const SampleSpec& spec, const DataSource& data, int64_t count, Choose choose)
      : spec_(spec), data_(data), count_(count), choose_(std::move(choose)) {}
  void BeginLoading();
  absl::Status Load(int64_t index);

  const SampleSpec& spec_;
  const DataSource& data_;
  const int64_t count_;
  const Choose choose_;
  Batch batches_[2];
  int64_t next_ = 0;
  std::future<absl::Status> loaded_;
  // Last, so that it has stopped before the rest is gone.
  ThreadPool thread_{1};
};

}  // namespace gradwire
