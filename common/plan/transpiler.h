#pragma once

#include <cstdint>
#include <vector>

#include "absl/status/statusor.h"
#include "proto/plan.pb.h"

namespace gradwire {

enum class Placement {
  // Largest block first, each to the pserver that holds the fewest bytes so far.
  kBalanced,
  // Block id modulo the number of pservers.
  kRoundRobin,
  // XXH3-64 of the tensor's name, seeded with the block's offset in elements, modulo that number.
  kHash,
};

// The fields of PserverProgram that say how its blocks travel.
struct Compression {
  v1::Compression kind = v1::COMPRESSION_NONE;
  double kept_fraction = 0;
};

struct TranspileOptions {
  int pservers = 1;
  // Rounded down to whole floats; from 4 bytes to 64 MiB.
  // Smaller blocks cost more messages. With larger ones a step idles for longer, while its first
  // block goes up and its last comes back.
  int64_t block_bytes = 512 << 10;
  Placement placement = Placement::kBalanced;
  // The job's, from which tables draw their new rows.
  uint64_t seed = 0;
  // As in PserverProgram.
  bool relaxed = false;
  bool geo = false;
  uint64_t table_memory = 0;
  // For each of the program's tables. One that has none here is in group 0, with room for any
  // dense optimizer's state.
  struct TableOptimizer {
    uint32_t group = 0;
    // As in TableSpec.
    uint32_t states = 2;
    uint32_t row_states = 0;
  };
  std::vector<TableOptimizer> table_optimizers;
  // For each of its parameters, likewise.
  std::vector<uint32_t> parameter_groups;
  Compression compression;
};

// Reads a Table's `type`, which is float32 if it is empty.
absl::StatusOr<v1::RowType> ParseRowType(const std::string& name);

// Cuts the program's parameters into blocks and places them. A pure function, so each trainer works
// out the same plan. Of the graph it reads only the order in which the parameters are used.
absl::StatusOr<v1::Plan> Transpile(const v1::Program& program, const TranspileOptions& options);

// The same model with the same blocks, as a process plans it that holds all of it itself.
v1::Plan InOnePartition(const v1::Plan& plan);

}  // namespace gradwire
