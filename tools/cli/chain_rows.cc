#include "tools/cli/chain_rows.h"

#include <algorithm>
#include <deque>

#include "common/rows/row_page.h"

namespace gradwire {

void ChainRows::BeginCheckpoint(const v1::Manifest& manifest) {
  tables_.assign(manifest.tables().begin(), manifest.tables().end());
  steps_.resize(tables_.size());
  for (int i = 0; i < manifest.elapsed_size(); ++i) steps_[i] += manifest.elapsed(i);
}

void ChainRows::Add(const Page& page) {
  for (const uint8_t bucket : page.header.table().replaced_buckets())
    pages_.erase({page.header.table().table(), bucket});
  if (const v1::RowPage& rows = page.header.rows(); page.header.has_rows() && !rows.candidates())
    pages_[{rows.table(), rows.bucket()}].push_back({page, steps_[rows.table()]});
}

absl::Status ChainRows::Merge(TableAndBucket bucket) {
  if (merged_bucket_ == bucket) return absl::OkStatus();
  const v1::TableSpec& spec = tables_[bucket.first];
  const uint64_t expire_after = spec.limits().expire_after();
  std::deque<RowPage> pages;
  // The versions of the ids' rows, from the oldest on. That of a row that is gone is null.
  using Version = std::pair<uint64_t, const float*>;
  std::vector<Version> versions;
  for (const auto& [saved, steps] : pages_[bucket]) {
    GW_ASSIGN_OR_RETURN(pages.emplace_back(),
                        RowPage::Parse(saved.header.rows(), saved.payload, spec));
    const RowPage& page = pages.back();
    const size_t size = RowPage::RecordSize(page.header, spec);
    const uint64_t since = steps_[bucket.first] - steps;
    for (size_t i = 0; i < page.ids.size(); ++i) {
      const bool expired =
          expire_after != 0 && !page.ages.empty() && page.ages[i] + since >= expire_after;
      versions.emplace_back(page.ids[i], expired ? nullptr : &page.records[i * size]);
    }
    for (const uint64_t id : page.removed) versions.emplace_back(id, nullptr);
  }
  if (!std::ranges::is_sorted(versions, {}, &Version::first))
    std::ranges::stable_sort(versions, {}, &Version::first);
  merged_ = {};
  merged_bucket_ = bucket;
  for (size_t i = 0; i < versions.size(); ++i) {
    const auto [id, row] = versions[i];
    if (row == nullptr || (i + 1 < versions.size() && versions[i + 1].first == id)) continue;
    merged_.ids.push_back(id);
    merged_.values.insert(merged_.values.end(), row, row + spec.width());
  }
  return absl::OkStatus();
}

absl::StatusOr<std::vector<uint64_t>> ChainRows::Count() {
  std::vector<uint64_t> counts(tables_.size());
  for (const auto& [bucket, pages] : pages_) {
    GW_RETURN_IF_ERROR(Merge(bucket));
    counts[bucket.first] += merged_.ids.size();
  }
  return counts;
}

absl::StatusOr<OwnedRows> ChainRows::Scan(const RowScan& scan) {
  const size_t width = scan.ids_only ? 0 : tables_[scan.table].width();
  OwnedRows found{scan.table};
  const auto end = pages_.lower_bound({scan.table + 1, 0});
  for (auto next = pages_.lower_bound({scan.table, scan.bucket});
       next != end && found.ids.size() < scan.count; ++next) {
    GW_RETURN_IF_ERROR(Merge(next->first));
    const uint64_t least = next->first.second == scan.bucket ? scan.first : 0;
    const size_t first = std::ranges::lower_bound(merged_.ids, least) - merged_.ids.begin();
    const size_t last = std::min(merged_.ids.size(), first + scan.count - found.ids.size());
    found.ids.insert(found.ids.end(), merged_.ids.begin() + first, merged_.ids.begin() + last);
    found.values.insert(found.values.end(), merged_.values.begin() + first * width,
                        merged_.values.begin() + last * width);
  }
  return found;
}

}  // namespace gradwire
