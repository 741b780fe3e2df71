#include "common/rows/row_page.h"

#include <algorithm>
#include <numeric>

#include "common/base/fingerprint.h"
#include "common/base/report.h"
#include "common/plan/limits.h"
#include "common/rows/buckets.h"
#include "common/rows/table_spec.h"

namespace gradwire {
namespace {

size_t BytesPerId(const v1::RowPage& header, const v1::TableSpec& spec) {
  return 8 + 8 * header.training() + 4 * RowPage::RecordSize(header, spec);
}

size_t PayloadBytes(const v1::RowPage& header, const v1::TableSpec& spec) {
  return header.count() * BytesPerId(header, spec) + size_t{8} * header.removed();
}

absl::Status CheckPlaces(const v1::RowPage& header, absl::Span<const uint64_t> ids) {
  for (size_t i = 0; i < ids.size(); ++i) {
    if (ids[i] < header.first() || ids[i] > header.last() || BucketOf(ids[i]) != header.bucket() ||
        (i > 0 && ids[i] <= ids[i - 1])) {
      return Invalid("id ", ids[i], " is out of place in its page");
    }
  }
  return absl::OkStatus();
}

}  // namespace

size_t RowPage::RecordSize(const v1::RowPage& header, const v1::TableSpec& spec) {
  if (header.candidates()) return 1;
  return (header.weights() ? spec.width() : 0) + (header.training() ? StateSize(spec) : 0);
}

uint32_t RowPage::Capacity(const v1::RowPage& header, const v1::TableSpec& spec) {
  return (8 << 20) / BytesPerId(header, spec);
}

absl::Status CheckRowPage(const v1::RowPage& header, const v1::TableSpec& spec) {
  if (header.bucket() >= kBuckets) return Invalid("there is no bucket ", header.bucket());
  if (header.candidates() && !(header.weights() && header.training())) {
    return Invalid("a page of candidates must be whole");
  }
  if (header.removed() > 0 && !header.changes()) return Invalid("only changes have removed ids");
  if (PayloadBytes(header, spec) <= kMaxRowBytes) return absl::OkStatus();
  return Invalid("a page holds ", FormatBytes(kMaxRowBytes), " at most");
}

absl::StatusOr<RowPage> RowPage::Decode(const v1::RowPage& header, const Payload& payload,
                                        const v1::TableSpec& spec) {
  GW_RETURN_IF_ERROR(CheckRowPage(header, spec));
  const size_t count = header.count();
  if (payload.size() != PayloadBytes(header, spec)) {
    return Invalid("a page of ", Count(count, "row"), " of table ", Printable(spec.name()),
                   " cannot have ", payload.size(), " bytes");
  }
  RowPage page{header};
  PayloadReader reader(payload);
  FillFrom(reader, count, page.ids);
  FillFrom(reader, count * header.training(), page.ages);
  FillFrom(reader, count * RecordSize(header, spec), page.records);
  FillFrom(reader, header.removed(), page.removed);
  return page;
}

absl::StatusOr<RowPage> RowPage::Parse(const v1::RowPage& header, const Payload& payload,
                                       const v1::TableSpec& spec) {
  GW_ASSIGN_OR_RETURN(RowPage page, Decode(header, payload, spec));
  GW_RETURN_IF_ERROR(CheckPlaces(header, page.ids));
  GW_RETURN_IF_ERROR(CheckPlaces(header, page.removed));
  if (std::any_of(page.ages.begin(), page.ages.end(), [](uint64_t age) { return age >> 56; })) {
    return Invalid("the age of a row must be from 0 to below 2^56");
  }
  return page;
}

void RowPage::Append(const RowPage& next) {
  ids.insert(ids.end(), next.ids.begin(), next.ids.end());
  ages.insert(ages.end(), next.ages.begin(), next.ages.end());
  records.insert(records.end(), next.records.begin(), next.records.end());
  header.set_count(ids.size());
}

Payload RowPage::TakePayload() {
  Payload payload;
  payload.Append(OwningChunk(std::exchange(ids, {})));
  payload.Append(OwningChunk(std::exchange(ages, {})));
  payload.Append(OwningChunk(std::exchange(records, {})));
  if (!removed.empty()) payload.Append(OwningChunk(std::exchange(removed, {})));
  return payload;
}

RowPage SortRows(const TableContents& table, const v1::TableSpec& spec) {
  const size_t size = RowPage::RecordSize(table.header, spec);
  std::vector<size_t> order(table.ids.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::sort(order, InSavedOrder, [&](size_t i) { return table.ids[i]; });
  RowPage sorted{table.header};
  sorted.records.reserve(table.records.size());
  for (const size_t i : order) {
    sorted.ids.push_back(table.ids[i]);
    if (table.header.training()) sorted.ages.push_back(table.ages[i]);
    const absl::Span<const float> record = table.records.subspan(i * size, size);
    sorted.records.insert(sorted.records.end(), record.begin(), record.end());
  }
  return sorted;
}

std::vector<Page> CutIntoPages(const TableContents& table, const v1::PserverProgram& partition) {
  v1::RowPage header = table.header;
  const v1::TableSpec& spec = partition.tables(header.table());
  const size_t size = RowPage::RecordSize(header, spec);
  std::vector<Page> pages;
  for (const uint32_t bucket : BucketsOf(partition, header.table())) {
    header.set_bucket(bucket);
    header.set_first(0);
    const uint64_t* const first = std::ranges::lower_bound(table.ids, bucket, {}, BucketOf);
    size_t begin = first - table.ids.begin();
    size_t left = std::ranges::upper_bound(table.ids, bucket, {}, BucketOf) - first;
    do {
      const size_t count = std::min<size_t>(left, RowPage::Capacity(header, spec));
      header.set_count(count);
      header.set_last(count < left ? table.ids[begin + count - 1] : UINT64_MAX);
      Page& page = pages.emplace_back();
      *page.header.mutable_rows() = header;
      page.payload.Append({AsBytes(table.ids.subspan(begin, count))});
      if (header.training()) page.payload.Append({AsBytes(table.ages.subspan(begin, count))});
      page.payload.Append({AsBytes(table.records.subspan(begin * size, count * size))});
      begin += count;
      left -= count;
      header.set_first(header.last() + 1);
    } while (left > 0);
  }
  return pages;
}

}  // namespace gradwire
