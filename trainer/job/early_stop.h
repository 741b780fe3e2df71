#pragma once

#include <functional>
#include <map>

#include "common/base/status.h"
#include "common/job/job_options.h"

namespace gradwire {

// The lead's record of a job's evaluations, for --early_stop. It is kept in a file, so that a lead
// that is restarted or replaced decides as the first would have: in the checkpoint folder, or else
// beside the saved model until the job has ended.
class EarlyStop {
 public:
  // Saves the model as it is now.
  using Save = std::function<absl::Status()>;

  // For a job that has made `steps`. Later evaluations are forgotten, since they will be made
  // again.
  static absl::StatusOr<EarlyStop> Open(const JobOptions& options, int64_t steps, Save save);

  // Saves the model if no earlier evaluation had so low a loss.
  absl::Status Add(int64_t step, float loss);
  bool Has(int64_t step) const { return losses_.contains(step); }
  bool HasRunOutOfPatience() const;
  // The step and the loss of the best evaluation. There has been one.
  std::pair<int64_t, float> best() const { return *FindBest(); }
  // Call it once the job has finished.
  void Close() const;

 private:
  using Losses = std::map<int64_t, float>;

  Losses::const_iterator FindBest() const;

  int64_t patience_ = 0;
  Save save_;
  // It is empty if the job writes nothing.
  std::string path_;
  bool outlives_job_ = false;
  // By step.
  Losses losses_;
};

}  // namespace gradwire
