#pragma once

#include <memory>
#include <string>
#include <vector>

#include "common/job/job_options.h"
#include "trainer/client/links.h"
#include "trainer/data/data_source.h"
#include "trainer/job/reporter.h"

namespace gradwire {

// All that one trainer process does.
struct TrainRequest {
  // Valid. The model and the data that they name replace those below.
  JobOptions options;
  v1::Program program;
  std::shared_ptr<const DataSource> data;
  std::shared_ptr<const DataSource> eval_data;

  // With no endpoints the job is local. Train fills in the fields from `tracer` on.
  SessionOptions cluster;
  // The hosts that it binds, and that its peers use, for collectives. Both have defaults.
  std::string listen;
  std::string advertise;
  // Its number among the trainers of its machine, which decides its GPU.
  int local_rank = 0;
  Progress progress = Progress::kNone;
  // An error once the job should stop, which with checkpoints it does after the next. It is called
  // from any thread.
  std::function<absl::Status()> interruption = absl::OkStatus;
  // Whether that interruption only asks this trainer to leave the job to the others.
  std::function<bool()> wants_to_leave = [] { return false; };
  // Written as well as options.metrics and options.save.
  std::string extra_metrics;
  std::string extra_save;
};

// The lead alone reports and saves. It returns once the whole job has ended or this
// trainer has left it, and rejoins whenever another process has been restarted.
absl::Status Train(const TrainRequest& request);

}  // namespace gradwire
