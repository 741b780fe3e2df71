// What a table's description means, and its checks.

#pragma once

#include "common/base/status.h"
#include "common/plan/transpiler.h"
#include "proto/plan.pb.h"

namespace gradwire {

using TableSpecs = google::protobuf::RepeatedPtrField<v1::TableSpec>;

// An error names the field, which is also the name of its flag.
absl::Status ValidateTableLimits(const v1::TableLimits& limits);
absl::Status ValidateTableSpec(const v1::TableSpec& spec);

// The room for state that a table needs under `optimizer`, which is valid and in that group.
TranspileOptions::TableOptimizer TableOptimizerOf(uint32_t group, const v1::Optimizer& optimizer);

// How many floats of optimizer state each row has.
inline size_t StateSize(const v1::TableSpec& spec) {
  return size_t{spec.width()} * spec.states() + spec.row_states();
}

// Checks that each table has an optimizer whose state fits its rows. `hyperparameters` are valid.
absl::Status CheckTableOptimizers(const TableSpecs& specs,
                                  const v1::Hyperparameters& hyperparameters);

// Whether the table counts how often an id has occurred before it gives that id a row.
inline bool CountsSightings(const v1::TableSpec& spec) { return spec.limits().admit_after() > 1; }

}  // namespace gradwire
