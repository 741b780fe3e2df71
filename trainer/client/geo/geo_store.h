#pragma once

#include "common/job/job_options.h"
#include "common/optimizer/updater.h"
#include "common/trace/time_split.h"
#include "trainer/client/runtime.h"

namespace gradwire {

// The references must outlive the store.
struct GeoSetup {
  const JobOptions& options;
  SessionOptions& cluster;
  // The store keeps the plan's optimizers and the tensors for its own model. It leaves the plan of
  // the shared weights here, and the memory in which those land.
  StoreContents& contents;
  Runtime& runtime;
  TimeSplit& split;
  // Applies the trainer's own steps, in the memory where the tensors lie.
  std::unique_ptr<Updater> updater;
  // The job's length, if the program knows it.
  std::optional<uint64_t> total_steps;
  // Ends all other threads' calls of the store, before that joins a view by itself.
  std::function<void()> before_rejoin;
};

// The store of mode geo. A step updates a model in the trainer's own process. After the steps that
// the GeoSchedule names, the store sends a fragment's drift to the pservers, and merges their
// answer a fixed number of steps later. docs/modes.md has the formulas.
//
// All trainers count the same steps, so each exchange is one sync step to the pservers. A trainer
// with no work counts empty steps, and still takes part. Once an exchange shows that no trainer
// works, they take back the empty steps and exchange every fragment, which leaves all with the same
// weights. A commit that is a `meeting` asks whether that is so, and is postponed if it is not.
absl::StatusOr<std::unique_ptr<ParameterStore>> NewGeoStore(GeoSetup setup);

}  // namespace gradwire
