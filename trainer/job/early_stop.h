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
  struct Setup {
    // The steps that the job has made. Later evaluations are forgotten, and will be made again.
    int64_t steps = 0;
    // The fingerprint of the evaluation data.
    uint64_t data = 0;
    // Saves the model as it is now.
    std::function<absl::Status()> save;
  };

  static absl::StatusOr<EarlyStop> Open(const JobOptions& options, Setup setup);

  // Saves the model if no earlier evaluation had so low a loss.
  absl::Status Add(int64_t step, float loss);
  bool Has(int64_t step) const { return evaluations_.contains(step); }
  bool HasRunOutOfPatience() const;

  // The rest needs an evaluation.
  int64_t best_step() const { return FindBest()->first; }
  float best_loss() const { return FindBest()->second.loss; }
  // Fails unless the file of --save is still the one that the best evaluation has written.
  absl::Status CheckSavedModel() const;
  // Call it once the job has finished.
  void Close() const;

 private:
  struct Evaluation {
    float loss = 0;
    // The fingerprint of the file that it has saved, or 0.
    uint64_t model = 0;
  };
  // By step.
  using Evaluations = std::map<int64_t, Evaluation>;

  absl::Status Read();
  Evaluations::const_iterator FindBest() const;

  Setup setup_;
  int64_t patience_ = 0;
  // Each is empty if the job writes no such file.
  std::string model_path_;
  std::string path_;
  bool outlives_job_ = false;
  Evaluations evaluations_;
};

}  // namespace gradwire
