#pragma once

#include <cstdint>
#include <vector>

#include "common/rows/rows.h"
#include "proto/internal/pserver.pb.h"
#include "tests/simulation/table_model.h"

namespace gradwire::simulation {

using Tensors = std::vector<std::vector<float>>;
// In order of table.
using TableRows = std::vector<OwnedRows>;

// A random job, and what one sequential program computes for it. It uses all that the protocol
// offers: groups with and without state, clipping, averaging, changing rates, absent tensors,
// assigned ones, and tables with all their limits.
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
  // What a trainer reads before `step`. After the last one, that is every id, as in evaluation.
  TableRows RowsRead(uint32_t trainer, uint64_t step) const;
  TableRows RowGradients(uint32_t trainer, uint64_t step) const;

  uint32_t trainers;
  uint64_t steps;
  v1::Plan plan;
  // By step, from 0.
  std::vector<Tensors> versions;
  std::vector<v1::StepTotals> totals;
  std::vector<std::vector<TableModel>> tables;
  TableRows starting_rows;

 private:
  uint64_t Draw(std::initializer_list<uint64_t> name, uint64_t range) const;
  v1::Hyperparameters HyperparametersOf(uint64_t step) const;
  void RunSequentially();
  void AddTables(v1::Program& program) const;
  void StartTables();
  // By table and id: the gradient and the sightings.
  using MergedRows = std::vector<std::map<uint64_t, std::pair<std::vector<float>, uint64_t>>>;
  void MergeRows(uint32_t trainer, uint64_t step, float weight, MergedRows& merged) const;
  void UpdateTables(uint64_t step, const MergedRows& merged, float scale,
                    std::vector<int>& updates);

  const uint64_t seed_;
  // All that occur, in order of bucket.
  std::vector<uint64_t> ids_;
};

std::vector<float*> Pointers(Tensors& tensors);
std::vector<Rows> Views(const TableRows& tables);
// Spoils the values, which the answers then replace.
std::vector<RowQuery> QueriesInto(TableRows& tables);
bool SameValues(const TableRows& a, const TableRows& b);

}  // namespace gradwire::simulation
