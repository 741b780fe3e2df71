#include "pserver/storage/table_snapshot.h"

#include <numeric>

#include "common/base/fingerprint.h"
#include "pserver/storage/sort.h"

namespace gradwire {
namespace {

// Those of the ids that are in these buckets, in their saved order. `ids` are in rising order.
RawVector<uint64_t> ByBucket(absl::Span<const uint64_t> ids, const std::bitset<kBuckets>& buckets) {
  std::array<size_t, kBuckets + 1> starts = {};
  for (const uint64_t id : ids) starts[BucketOf(id) + 1] += buckets[BucketOf(id)];
  std::partial_sum(starts.begin(), starts.end(), starts.begin());
  RawVector<uint64_t> ordered(starts.back());
  for (const uint64_t id : ids) {
    if (buckets[BucketOf(id)]) ordered[starts[BucketOf(id)]++] = id;
  }
  return ordered;
}

}  // namespace

Page ToPage(RowPage rows, DiskReads reads) {
  Page page{.payload = rows.TakePayload()};
  *page.header.mutable_rows() = std::move(rows.header);
  if (reads.empty()) return page;
  page.fill = [pending = std::make_shared<DiskReads>(std::move(reads)), memory = page.payload] {
    return pending->ReadAndDeliver();
  };
  return page;
}

TableSnapshot::TableSnapshot(std::vector<Source> sources) : sources_(std::move(sources)) {
  for (const Source& source : sources_) source.table.Freeze();
  header_.set_weights(true);
  header_.set_training(true);
}

TableSnapshot::~TableSnapshot() {
  for (const Source& source : sources_) source.table.ThawBelow(kBuckets).IgnoreError();
}

Page TableSnapshot::TablePage(uint32_t table) const {
  const Source& source = sources_[table];
  Page page;
  v1::TablePage& header = *page.header.mutable_table();
  header.set_table(table);
  header.set_updates(source.updates);
  for (uint32_t bucket = 0; bucket < kBuckets; ++bucket) {
    if (source.buckets[bucket] && (!source.changes || source.changes->IsReplaced(bucket)))
      header.mutable_replaced_buckets()->push_back(static_cast<char>(bucket));
  }
  return page;
}

absl::Status TableSnapshot::ListNextIds() {
  Source& source = sources_[header_.table()];
  ids_.clear();
  ids_read_ = 0;
  header_.set_candidates(buckets_.size() > 0 && !header_.candidates() &&
                         CountsSightings(source.table.spec()));
  const uint32_t first = header_.candidates() ? buckets_.begin : buckets_.end;
  // What lies before has been read, so its changes need no more copies.
  GW_RETURN_IF_ERROR(source.table.ThawBelow(first));
  if (first == kBuckets) {
    header_.set_table(header_.table() + 1);
    buckets_ = {};
    return absl::OkStatus();
  }
  const auto end_of = [first](const Stripes& in) { return in.BucketsIn(in.Of(first)).end; };
  header_.set_updates(source.updates);
  header_.set_changes(source.changes && !source.changes->IsReplaced(first));
  buckets_ = {first, source.changes ? end_of(source.changes->stripes()) : kBuckets};
  if (header_.changes()) {
    ids_ = ByBucket(source.changes->Ids(source.changes->stripes().Of(first)), source.buckets);
    return absl::OkStatus();
  }
  // The table may have grown since its log began.
  buckets_.end = std::min(buckets_.end, end_of(source.table.frozen_stripes()));
  RawVector<uint64_t> ids = source.table.FrozenIds(buckets_, header_.candidates());
  Sort(absl::MakeSpan(ids));
  ids_ = ByBucket(ids, source.buckets);
  return absl::OkStatus();
}

Page TableSnapshot::ReadNextIds() {
  const Table& table = sources_[header_.table()].table;
  const auto rest = absl::MakeConstSpan(ids_).subspan(ids_read_);
  v1::RowPage header = header_;
  header.set_bucket(BucketOf(rest[0]));
  const bool resumes = ids_read_ > 0 && BucketOf(ids_[ids_read_ - 1]) == header.bucket();
  const size_t most = std::max(1u, RowPage::Capacity(header, table.spec()));
  const size_t in_bucket = CountBefore(rest, header.bucket() + 1);
  // The stripes may differ between two replicas, but where they cut a bucket must not.
  size_t count = std::min(in_bucket, most);
  if (!resumes && in_bucket <= most)
    count = rest.size() <= most ? rest.size() : CountBefore(rest, BucketOf(rest[most]));
  header.set_first(resumes ? ids_[ids_read_ - 1] + 1 : 0);
  header.set_last(count < in_bucket ? rest[count - 1] : UINT64_MAX);
  ids_read_ += count;
  DiskReads reads;
  RowPage page = table.ReadFrozen(header, rest.first(count), reads);
  return ToPage(std::move(page), std::move(reads));
}

absl::StatusOr<std::optional<Page>> TableSnapshot::Next() {
  if (table_pages_ < sources_.size()) return TablePage(table_pages_++);
  while (header_.table() < sources_.size()) {
    if (ids_read_ < ids_.size()) return ReadNextIds();
    GW_RETURN_IF_ERROR(ListNextIds());
  }
  return std::nullopt;
}

absl::Status ForEachBucket(const Page& page, absl::FunctionRef<absl::Status(const Page&)> visit) {
  if (!page.header.has_rows()) return visit(page);
  const v1::RowPage& whole = page.header.rows();
  const size_t id_bytes = sizeof(uint64_t), removed_bytes = whole.removed() * id_bytes;
  const size_t record_bytes =
      whole.count() == 0 ? 0 : (page.payload.size() - removed_bytes) / whole.count() - 2 * id_bytes;
  PayloadReader ages(page.payload), records(page.payload), last(page.payload);
  RawVector<uint64_t> all_ids, all_removed;
  FillFrom(ages, whole.count(), all_ids);
  records.Skip(2 * id_bytes * whole.count());
  last.Skip(page.payload.size() - removed_bytes);
  FillFrom(last, whole.removed(), all_removed);

  Page part{page.header};
  v1::RowPage& header = *part.header.mutable_rows();
  absl::Span<const uint64_t> ids = all_ids, removed = all_removed;
  std::string bytes;
  for (uint32_t bucket = whole.bucket(); !ids.empty() || !removed.empty(); ++bucket) {
    const size_t count = CountBefore(ids, bucket + 1), gone = CountBefore(removed, bucket + 1);
    if (count == 0 && gone == 0) continue;
    header.set_bucket(bucket);
    header.set_count(count);
    header.set_removed(gone);
    bytes.clear();
    absl::StrAppend(&bytes, AsBytes(ids.first(count)));
    bytes.resize(count * (2 * id_bytes + record_bytes));
    ages.CopyTo(bytes.data() + count * id_bytes, count * id_bytes);
    records.CopyTo(bytes.data() + 2 * count * id_bytes, count * record_bytes);
    absl::StrAppend(&bytes, AsBytes(removed.first(gone)));
    part.payload = {};
    part.payload.Append({bytes});
    GW_RETURN_IF_ERROR(visit(part));
    ids.remove_prefix(count);
    removed.remove_prefix(gone);
  }
  return absl::OkStatus();
}

}  // namespace gradwire
