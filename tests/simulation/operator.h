#pragma once

#include "proto/internal/roster.pb.h"
#include "tests/simulation/process.h"

namespace gradwire::simulation {

// Stands for `gradwire resize`. It repeats a request to the pservers until the roster has changed
// as it asks, a move has been undone, or the job has finished.
class Operator : public Process {
 public:
  Operator(World& world, wire::Resize request) : Process(world), request_(std::move(request)) {}

  void Terminate() override { Kill(); }

 private:
  void OnBoot() override { first_epoch_ = world_.NewestRoster().epoch(); }
  void Tick() override;

  wire::Resize request_;
  uint64_t first_epoch_ = 0;
  int ticks_ = 0;
  const absl::Time never_cut_;
};

}  // namespace gradwire::simulation
