#pragma once

#include <functional>

#include "absl/status/statusor.h"
#include "common/rows/rows.h"

namespace gradwire {

using ScanRows = std::function<absl::StatusOr<OwnedRows>(const RowScan&)>;

// Goes through a whole table in its saved order, 8 MiB at a time at most.
absl::Status ForEachPage(const ScanRows& scan, uint32_t table, size_t width, bool ids_only,
                         const std::function<absl::Status(const OwnedRows&)>& visit);

}  // namespace gradwire
