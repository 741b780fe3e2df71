// What the native trainer leaves behind: the model, the profile and the last evaluation.

#pragma once

#include "trainer/job/loop.h"
#include "trainer/job/model_writer.h"

namespace gradwire {

// The files that a trainer writes if it leads. One that can never lead has none.
struct OutputFiles {
  static OutputFiles Of(const TrainRequest& request);

  // Finds out at the start whether they could be written.
  absl::Status Check(const v1::Program& program) const;

  std::vector<std::string> models;
  std::vector<std::string> metrics;
  // These two may be empty.
  std::string profile;
  std::string tensorboard;
};

// Its calls are for the time between two steps.
struct Results {
  // Saves the model as it is now, which --early_stop has found to be the best so far.
  absl::Status SaveBest() const;
  // At the job's end the lead saves the model and the profile, and evaluates. A job that has not
  // `had_work` leaves its profile as it is.
  absl::Status Write(Loop& loop, const std::optional<EarlyStop>& early_stop, bool had_work) const;
  // Meanwhile each other trainer takes its part in that evaluation, if it has one.
  absl::Status Help(Loop& loop) const;

  const JobOptions& options;
  const OutputFiles& files;
  const Workload& workload;
  Executor& executor;
  Worker& worker;
  Reporter& reporter;
  // The updates run on the GPU, so the host's weights are stale.
  bool updates_on_device = false;

 private:
  absl::StatusOr<ModelWriter> NewModelWriter() const;
  absl::Status ReportBest(const EarlyStop& early_stop) const;
};

}  // namespace gradwire
