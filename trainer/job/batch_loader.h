#pragma once

#include <functional>
#include <future>

#include "common/base/thread_pool.h"
#include "trainer/data/sample_spec.h"
#include "trainer/executor/executor.h"
#include "trainer/executor/id_preparer.h"

namespace gradwire {

// The batches of one part, one for each slice that has samples. There is at least one.
using Batches = absl::Span<Batch>;

// Reads a part's batches and prepares their ids, on a thread of its own while those before are in
// use.
class BatchLoader {
 public:
  // Sets the `step`, the `rows` and the `index` of the next part's batches. Returns how many of
  // them it has used, or 0 if there is no further part.
  using Choose = std::function<absl::StatusOr<size_t>(Batches room)>;

  struct Setup {
    // These three must outlive it.
    Executor& executor;
    const SampleSpec& spec;
    const DataSource& data;
    Choose choose;
    // If set, it also reads the tables' rows.
    ReadRows read_ahead;
  };

  explicit BatchLoader(Setup setup)
      : setup_(std::move(setup)), preparer_(setup_.executor.program()) {}

  // Makes room for parts of up to this many batches, with up to `rows` samples each. It forgets a
  // part that has been prefetched.
  absl::Status Begin(size_t slices, int64_t rows);

  // Empty at the end, and otherwise valid until the next call.
  absl::StatusOr<Batches> Next();
  // Begins on the next one. Without this, Next does the work itself.
  void Prefetch();
  // What Next will return, if that is ready and no error. Otherwise it is empty.
  Batches Peek() const;
  // Waits until Prefetch has done its work.
  void Settle() const {
    if (loaded_.valid()) loaded_.wait();
  }
  // The next batch's rows will be read when it is trained, after all.
  void ForgetRows() {
    Settle();
    for (std::vector<Batch>& part : batches_) part[0].read_ahead = false;
  }

 private:
  absl::StatusOr<Batches> Load();
  absl::Status Fill(Batch& batch);

  const Setup setup_;
  IdPreparer preparer_;
  std::vector<Batch> batches_[2];
  int64_t count_ = 0;
  std::shared_future<absl::StatusOr<Batches>> loaded_;
  // Last, so that it has stopped before the rest is gone.
  ThreadPool thread_{1};
};

}  // namespace gradwire
