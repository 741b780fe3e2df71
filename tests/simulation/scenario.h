#pragma once

#include <cstdint>
#include <vector>

#include "proto/pserver.pb.h"

namespace gradwire::simulation {

using Tensors = std::vector<std::vector<float>>;

// A random job, and what one sequential program computes for it. It uses all that the protocol
// offers: groups with and without state, clipping, averaging, changing rates, absent tensors and
// assigned ones.
class Scenario {
 public:
  // With 0 trainers, their number is random too.
  explicit Scenario(uint64_t seed, uint32_t trainers = 0);

  // They depend on the weights, so a trainer that had stale ones spoils the result.
  Tensors Gradients(uint32_t trainer, uint64_t step, const Tensors& weights) const;
  v1::Commit CommitOf(uint32_t trainer, uint64_t step) const;
  bool IsAbsent(uint32_t trainer, uint64_t step, size_t tensor) const;
  // What a trainer's memory holds before the job. Only trainer 0's counts.
  Tensors StartingValues(uint32_t trainer) const;

  uint32_t trainers;
  uint64_t steps;
  v1::Plan plan;
  // By step, from 0.
  std::vector<Tensors> versions;
  std::vector<v1::StepTotals> totals;

 private:
  uint64_t Draw(std::initializer_list<uint64_t> name, uint64_t range) const;
  v1::Hyperparameters HyperparametersOf(uint64_t step) const;
  void RunSequentially();

  const uint64_t seed_;
};

std::vector<float*> Pointers(Tensors& tensors);

}  // namespace gradwire::simulation
