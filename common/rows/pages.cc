#include "common/rows/pages.h"

#include <algorithm>

#include "common/base/status.h"
#include "common/rows/buckets.h"

namespace gradwire {

absl::Status ForEachPage(const ScanRows& scan, uint32_t table, size_t width, bool ids_only,
                         const std::function<absl::Status(const OwnedRows&)>& visit) {
  constexpr size_t kPageBytes = 8 << 20;
  const uint32_t count = kPageBytes / (ids_only ? 8 : 8 + 4 * width);
  for (RowScan next{table, 0, 0, count, ids_only}; next.bucket < kBuckets;) {
    GW_ASSIGN_OR_RETURN(const OwnedRows page, scan(next));
    if (!page.ids.empty()) GW_RETURN_IF_ERROR(visit(page));
    if (page.ids.size() < count) break;
    next.first = page.ids.back() + 1;
    next.bucket = std::max(next.bucket, BucketOf(page.ids.back())) + (next.first == 0);
  }
  return absl::OkStatus();
}

}  // namespace gradwire
