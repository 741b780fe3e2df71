#pragma once

#include <map>

#include "common/job/job_options.h"
#include "tests/simulation/scenario.h"

namespace gradwire::simulation {

// A random job in mode geo, and what one sequential program computes for it from the formulas of
// docs/modes.md. It has momentum on both sides, any schedule and compression, assigned tensors,
// tables, uneven samples, and in a script trainers that run out of data.
class GeoScenario {
 public:
  // In a `steady` job every step takes 1 from each weight and from each row that it uses, whoever
  // makes it, and the pservers only average. Its trainers may change.
  GeoScenario(uint64_t seed, bool steady);

  // By table and id. An id that is not there has the initial value.
  using Tables = std::vector<std::map<uint64_t, std::vector<float>>>;
  struct Model {
    Tensors weights;
    Tables tables;
  };

  uint64_t LengthOf(uint32_t trainer) const;
  // What a trainer's memory holds before the job. Only trainer 0's counts.
  Tensors StartingValues(uint32_t trainer) const;
  wire::Commit CommitOf(uint32_t trainer, uint64_t step) const;
  Tensors Gradients(uint32_t trainer, uint64_t step, Tensors weights) const;
  // The rows that a step uses, with their values in `tables`. After the last step, that is all.
  TableRows RowsRead(uint32_t trainer, uint64_t step, const Tables& tables) const;
  TableRows RowGradients(uint32_t trainer, TableRows read) const;

  const bool steady;
  bool scripts;
  uint32_t trainers;
  uint64_t steps;
  JobOptions options;
  v1::Plan plan;
  TableRows starting_rows;
  // By trainer and step, from 0: its own model, before the job's last merge.
  std::vector<std::vector<Model>> own;
  Model result;

 private:
  class Run;

  uint64_t Draw(std::initializer_list<uint64_t> name, uint64_t range) const;
  void DrawOptions();
  void DrawPlan();

  const uint64_t seed_;
  std::vector<uint64_t> ids_;
};

}  // namespace gradwire::simulation
