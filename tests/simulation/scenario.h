#pragma once

#include <cstdint>
#include <vector>

#include "common/plan/transpiler.h"
#include "common/rows/rows.h"
#include "proto/internal/step.pb.h"
#include "tests/simulation/table_model.h"

namespace gradwire::simulation {

using Tensors = std::vector<std::vector<float>>;
// In order of table.
using TableRows = std::vector<OwnedRows>;

// One round of commits. A step of the native trainer has one, and a script's may have several,
// which together have the same result.
struct Round {
  enum Kind {
    kWholeStep,
    // These two are postponed: one trainer has asked for a meeting, or the agendas differ.
    kMeeting,
    kDisagreement,
    // These two share a step's tensors and tables, as two optimizers would.
    kFirstHalf,
    kSecondHalf,
  };

  bool postponed() const { return kind == kMeeting || kind == kDisagreement; }

  uint64_t step = 0;
  Kind kind = kWholeStep;
};

// A random job, and what one sequential program computes for it. It uses all that the protocol
// offers: groups with and without state, clipping, averaging, changing rates, absent tensors,
// assigned and adopted ones, measured norms, compression, trainers that run out of data, and tables
// of both types with all their limits and row-wise Adagrad, which some steps skip.
class Scenario {
 public:
  // A local one has one trainer, one partition and no compression. The last three have more steps,
  // so that there is time for resizes. With kSliced each of the `trainers` stands for a slice, and
  // only kCarrying has a compression that carries errors.
  enum Kind { kAny, kLocal, kLong, kSliced, kCarrying };
  explicit Scenario(uint64_t seed, Kind kind = kAny);

  // The gradients of a node of the tree of slices. A tensor that has none is empty.
  struct Sum {
    wire::Commit commit;
    Tensors gradients;
    TableRows rows;
  };
  Sum SumOf(uint32_t first_slice, uint32_t slices, uint64_t step, const Tensors& weights) const;

  // The same model on another cluster, with another block size and no compression.
  v1::Plan PlanFor(int partitions, int64_t block_bytes) const;
  // The values as they are once they have travelled, unless the job carries errors.
  Tensors Rounded(Tensors values) const;
  // Whether the trainer has run out of data, so that it contributes nothing.
  bool Rests(uint32_t trainer, uint64_t step) const;
  std::vector<Round> RoundsOfScript(uint64_t step) const;
  // Whether scripts take the checkpoints themselves, between two meetings.
  bool ScriptsTakeCheckpoints() const;
  // Whether the trainers name the rows of their next step ahead.
  bool Prefetches() const { return seed_ % 5 < 2; }
  std::string NoteOf(uint32_t trainer, const Round& round) const;

  // The gradients depend on the weights, so a trainer that had stale ones spoils the result.
  Tensors Gradients(uint32_t trainer, uint64_t step, const Tensors& weights) const;
  wire::Commit CommitOf(uint32_t trainer, uint64_t step) const;
  wire::Commit CommitOf(uint32_t trainer, const Round& round) const;
  // What a trainer's memory holds before the job. Only trainer 0's counts.
  Tensors StartingValues(uint32_t trainer) const;
  // What a trainer reads before `step`. After the last one, that is every id, as in evaluation.
  // With slices it reads for `count` of them at once.
  TableRows RowsRead(uint32_t trainer, uint64_t step, uint32_t count = 1) const;
  TableRows RowGradients(uint32_t trainer, uint64_t step) const;

  const bool sliced;
  const bool carries_errors;
  uint32_t trainers;
  uint64_t steps;
  v1::Plan plan;
  // These three go by step, from 0. The versions are the exact weights.
  std::vector<Tensors> versions;
  std::vector<wire::StepTotals> totals;
  std::vector<std::vector<TableModel>> tables;
  TableRows starting_rows;

 private:
  uint64_t Draw(std::initializer_list<uint64_t> name, uint64_t range) const;
  v1::Hyperparameters HyperparametersOf(uint64_t step) const;
  bool IsAbsent(uint32_t trainer, uint64_t step, size_t tensor) const;
  // Whether the tables begin with most of their rows, and a step changes few. Checkpoints are then
  // mostly increments.
  bool HasColdRows() const { return seed_ % 3 == 0; }
  bool SkipsTables(uint64_t step) const;
  v1::Plan Cut(TranspileOptions options) const;
  // The blocks of a tensor that are compressed.
  std::vector<v1::Block> CompressedBlocks(size_t tensor) const;
  void RunSequentially();
  void AddTables(v1::Program& program) const;
  void StartTables();
  // By table and id: the gradient and the sightings.
  using MergedRows = std::vector<std::map<uint64_t, std::pair<std::vector<float>, uint64_t>>>;
  void MergeRows(const TableRows& gradients, float weight, MergedRows& merged) const;
  void UpdateTables(uint64_t step, const MergedRows& merged, float scale,
                    std::vector<int>& updates);

  const uint64_t seed_;
  v1::Program program_;
  // All ids that occur, in order of bucket.
  std::vector<uint64_t> ids_;
};

std::vector<float*> Pointers(Tensors& tensors);
std::vector<Rows> Views(const TableRows& tables);
// Spoils the values, which the answers then replace.
std::vector<RowQuery> QueriesInto(TableRows& tables);
bool SameValues(const TableRows& a, const TableRows& b);

}  // namespace gradwire::simulation
