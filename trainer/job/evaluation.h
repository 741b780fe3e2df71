#pragma once

#include "trainer/client/worker.h"
#include "trainer/job/inference.h"
#include "trainer/job/tally.h"

namespace gradwire {

// One trainer's part in evaluating the model after a step.
//
// The data is cut into parts, which the trainers of a sync job take in turn. The others leave their
// tallies with a pserver. The lead does its own parts, and then each that it does not find there.
// So it waits for nobody, and a trainer that is slow or has other data costs only time.
class Evaluation {
 public:
  // The Worker is between two steps, and must outlive it. `fingerprint` is that of the data.
  Evaluation(const Inference::Setup& setup, Worker& worker, uint64_t fingerprint);

  // For the lead.
  absl::StatusOr<Scores> Lead();
  // For the other trainers of a sync job.
  absl::Status Help();

 private:
  // Returns the part's tally, serialized.
  absl::StatusOr<std::string> Compute(int64_t part);
  wire::PostKey KeyOf(int64_t part) const;

  const SampleSpec& spec_;
  Inference inference_;
  Worker& worker_;
  const int64_t rows_;
  const int64_t rows_per_part_;
  const int64_t parts_ = (rows_ - 1) / rows_per_part_ + 1;
  const int64_t trainers_ = worker_.merges_gradients() ? worker_.roster().trainers_size() : 1;
  const uint64_t task_;
};

}  // namespace gradwire
