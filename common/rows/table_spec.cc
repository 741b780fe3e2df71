#include "common/rows/table_spec.h"

#include <cmath>

#include "common/base/report.h"
#include "common/optimizer/hyperparameters.h"
#include "common/plan/limits.h"
#include "common/rows/buckets.h"

namespace gradwire {

absl::Status ValidateTableLimits(const v1::TableLimits& limits) {
  if (limits.max_rows() != 0 && limits.max_rows() < kBuckets) {
    return Invalid("max_rows must be 0 or at least ", kBuckets, ", one for each bucket");
  }
  return limits.expire_after() >> 48 ? Invalid("expire_after must be below 2^48")
                                     : absl::OkStatus();
}

absl::Status ValidateTableSpec(const v1::TableSpec& spec) {
  if (spec.width() < 1 || spec.width() > kMaxRowWidth) {
    return Invalid("its width must be from 1 to ", kMaxRowWidth);
  }
  if (spec.states() > kMaxSlots) return Invalid("no optimizer has ", spec.states(), " states");
  if (spec.row_states() > 1)
    return Invalid("no optimizer has ", spec.row_states(), " states for a whole row");
  if (!v1::RowType_IsValid(spec.type())) return Invalid("the type of its rows is unknown");
  if (!std::isfinite(std::abs(spec.constant()) + spec.uniform()) || spec.uniform() < 0) {
    return Invalid("its initializer is negative or not finite");
  }
  return ValidateTableLimits(spec.limits());
}

TranspileOptions::TableOptimizer TableOptimizerOf(uint32_t group, const v1::Optimizer& optimizer) {
  return {.group = group,
          .states = StatesOf(optimizer),
          .row_states = optimizer.has_rowwise_adagrad() ? 1u : 0u};
}

absl::Status CheckTableOptimizers(const TableSpecs& specs,
                                  const v1::Hyperparameters& hyperparameters) {
  for (const v1::TableSpec& spec : specs) {
    if (spec.group() >= static_cast<size_t>(hyperparameters.groups_size())) {
      return Invalid("it has no optimizer for table ", Printable(spec.name()));
    }
    const auto needed = TableOptimizerOf(spec.group(), hyperparameters.groups(spec.group()));
    if (needed.states > spec.states() || needed.row_states > spec.row_states()) {
      return Invalid(
          "table ", Printable(spec.name()),
          " has no room for its optimizer's state; a momentum must be above 0 from the start");
    }
  }
  return absl::OkStatus();
}

}  // namespace gradwire
