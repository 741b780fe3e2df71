// What the options of mode geo mean: when a trainer exchanges which part of the model, and how the
// pservers apply it.

#pragma once

#include "common/base/status.h"
#include "common/job/job_options.h"
#include "proto/plan.pb.h"

namespace gradwire {

// The checks across the options of mode geo. An error names the flag.
absl::Status CheckGeoOptions(const JobOptions& options);

// The pservers' optimizer, whose gradient is the shared weights less the trainers' mean.
v1::Hyperparameters OuterHyperparameters(const JobOptions& options);

// The model is cut into fragments, which take turns at even distances. Each is exchanged once in
// --local_steps. The schedule follows from the step's number, so all trainers have the same.
class GeoSchedule {
 public:
  // `options` has --local_steps.
  explicit GeoSchedule(const JobOptions& options);

  uint32_t fragments() const { return fragments_; }
  // The fewest steps between two turns.
  uint64_t interval() const { return local_steps_ / fragments_; }
  // An exchange that begins after step s is merged after step s + delay.
  uint64_t delay() const { return delay_; }
  // The fragment whose turn is the next to come, once these steps are done and have had their
  // turns.
  uint32_t NextTurn(uint64_t steps) const;
  // The fragment whose exchange begins after this step, which counts from 1.
  std::optional<uint32_t> TurnAfter(uint64_t step) const;

  // The ids of each fragment's blocks. The fragments are runs of blocks with about the same size.
  std::vector<std::vector<uint32_t>> BlocksByFragment(const v1::TrainerProgram& program) const;
  // A table's buckets are dealt out in turn, so that each fragment has some on each pserver.
  uint32_t FragmentOfBucket(uint32_t bucket) const { return bucket % fragments_; }

 private:
  uint64_t local_steps_;
  uint32_t fragments_;
  uint64_t delay_;
};

}  // namespace gradwire
