#pragma once

#include <shared_mutex>

#include "common/base/mutex.h"
#include "serving/follower.h"
#include "serving/signature.h"

namespace gradwire {

// The model that a server answers from. Many threads score with it while one updates it, and each
// call of Score sees one whole step.
class LiveModel {
 public:
  // What changes only when the job's model gains fields, or another job's takes its place.
  struct Structure {
    // With no initial values.
    v1::Program program;
    ModelSignature signature;
  };

  struct Status {
    // Null until the model has weights.
    std::shared_ptr<const Structure> structure;
    uint64_t step = 0;
    uint64_t updates = 0;
    // When the last update came, as MonotonicSeconds counts.
    double updated_at = 0;
    uint64_t table_rows = 0;
    uint64_t table_bytes = 0;
  };

  // A thread's own means of scoring. It stays on that thread, and starts empty.
  class Scorer {
    friend class LiveModel;
    std::shared_ptr<const Structure> structure_;
    std::unique_ptr<Predictor> predictor_;
    // The number of the update whose tensors the predictor has.
    uint64_t update_ = 0;
  };

  struct Scores {
    std::shared_ptr<const Structure> structure;
    uint64_t step = 0;
    std::vector<float> outputs;
  };

  // Each Scorer computes on this many threads.
  explicit LiveModel(int threads) : threads_(threads) {}

  // Reads a saved model into memory, so that its file may change afterwards. Its step is 0.
  absl::Status Load(const std::string& path);
  // Goes on to the follower's newest checkpoint, and returns whether there was one. After an error
  // the model is as it was, unless memory has run out half way, which leaves it with no weights.
  absl::StatusOr<bool> CatchUp(Follower& follower);

  // UNAVAILABLE if the model has no weights.
  absl::StatusOr<Scores> Score(const InferRequest& request, Scorer& scorer) const;
  Status status() const;

 private:
  // Reuses the present structure if the program is the same.
  absl::StatusOr<std::shared_ptr<const Structure>> StructureOf(v1::Program program) const;
  absl::Status Install(v1::Program program, Follower::Update& update);

  const int threads_;

  // Scorers share `weights_mutex_`, and an update has it alone. The update holds `turnstile_` while
  // it waits, or a steady stream of requests would keep it waiting for ever.
  mutable Mutex turnstile_;
  mutable std::shared_mutex weights_mutex_;
  std::vector<std::vector<float>> tensors_;
  ServedTables tables_;

  // An update changes the status while it has the weights too.
  mutable Mutex status_mutex_;
  Status status_ ABSL_GUARDED_BY(status_mutex_);
};

}  // namespace gradwire
