#pragma once

#include <functional>
#include <future>

#include "common/base/thread_pool.h"
#include "trainer/data/sample_spec.h"
#include "trainer/executor/executor.h"
#include "trainer/executor/id_preparer.h"

namespace gradwire {

// Reads a batch and prepares its ids, on a thread of its own while the one before is in use.
class BatchLoader {
 public:
  // Sets the `step`, the `rows` and the `index` of the next batch, or returns false if there is
  // none.
  using Choose = std::function<absl::StatusOr<bool>(Batch& batch)>;

  // `executor`, `spec` and `data` must outlive it. With `read_ahead`, it also reads the tables'
  // rows.
  static absl::StatusOr<std::unique_ptr<BatchLoader>> Create(Executor& executor,
                                                             const SampleSpec& spec,
                                                             const DataSource& data, Choose choose,
                                                             ReadRows read_ahead = nullptr);

  // Null at the end, and otherwise valid until the next call.
  absl::StatusOr<const Batch*> Next();
  // Begins on the next one. Without this, Next does the work itself.
  void Prefetch();
  // What Next will return, if that is a batch and is ready.
  Batch* Peek() const;
  // Waits until Prefetch has done its work.
  void Settle() const {
    if (loaded_.valid()) loaded_.wait();
  }
  // The next batch's rows will be read when it is trained, after all.
  void ForgetRows() {
    Settle();
    for (Batch& batch : batches_) batch.read_ahead = false;
  }

 private:
  BatchLoader(const v1::Program& program, const SampleSpec& spec, const DataSource& data,
              Choose choose, ReadRows read_ahead)
      : program_(program),
        spec_(spec),
        data_(data),
        choose_(std::move(choose)),
        read_ahead_(std::move(read_ahead)),
        preparer_(program) {}
  absl::StatusOr<Batch*> Load();

  const v1::Program& program_;
  const SampleSpec& spec_;
  const DataSource& data_;
  const Choose choose_;
  const ReadRows read_ahead_;
  IdPreparer preparer_;
  Batch batches_[2];
  int64_t count_ = 0;
  std::shared_future<absl::StatusOr<Batch*>> loaded_;
  // Last, so that it has stopped before the rest is gone.
  ThreadPool thread_{1};
};

}  // namespace gradwire
