// Checks of a table's description.

#pragma once

#include "common/base/status.h"
#include "proto/plan.pb.h"

namespace gradwire {

using TableSpecs = google::protobuf::RepeatedPtrField<v1::TableSpec>;

// An error names the field, which is also the name of its flag.
absl::Status ValidateTableLimits(const v1::TableLimits& limits);
absl::Status ValidateTableSpec(const v1::TableSpec& spec);

// Checks that each table has an optimizer whose state fits its rows. `hyperparameters` are valid.
absl::Status CheckTableOptimizers(const TableSpecs& specs,
                                  const v1::Hyperparameters& hyperparameters);

// Whether the table counts how often an id has occurred before it gives that id a row.
inline bool CountsSightings(const v1::TableSpec& spec) { return spec.limits().admit_after() > 1; }

}  // namespace gradwire
