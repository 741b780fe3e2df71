#include "pserver/storage/table_snapshot.h"

namespace gradwire {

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
  for (const uint32_t bucket : source.buckets) {
    if (!source.changes || source.changes->IsReplaced(bucket))
      header.mutable_replaced_buckets()->push_back(static_cast<char>(bucket));
  }
  return page;
}

RowPage TableSnapshot::ReadRows(DiskReads& reads) {
  Source& source = sources_[table_];
  const uint32_t bucket = source.buckets[bucket_];
  v1::RowPage wanted;
  wanted.set_table(table_);
  wanted.set_bucket(bucket);
  wanted.set_first(first_);
  wanted.set_weights(true);
  wanted.set_training(true);
  wanted.set_updates(source.updates);
  wanted.set_candidates(candidates_);
  wanted.set_count(RowPage::Capacity(wanted, source.table.spec()));
  RowPage page = source.changes && !source.changes->IsReplaced(bucket)
                     ? source.table.ReadFrozenChanges(wanted, source.changes->Ids(bucket), reads)
                     : source.table.ReadFrozenPage(wanted, reads);
  first_ = page.header.last() + 1;
  if (first_ != 0) return page;
  candidates_ = !candidates_ && CountsSightings(source.table.spec());
  if (!candidates_) ++bucket_;
  return page;
}

absl::StatusOr<std::optional<Page>> TableSnapshot::Next() {
  if (table_pages_ < sources_.size()) return TablePage(table_pages_++);
  for (; table_ < sources_.size(); ++table_, bucket_ = 0) {
    const Source& source = sources_[table_];
    while (bucket_ < source.buckets.size()) {
      // What lies before this page has been read, so its changes need no more copies.
      GW_RETURN_IF_ERROR(source.table.ThawBelow(source.buckets[bucket_]));
      DiskReads reads;
      RowPage page = ReadRows(reads);
      if (!page.ids.empty() || !page.removed.empty())
        return ToPage(std::move(page), std::move(reads));
    }
    GW_RETURN_IF_ERROR(source.table.ThawBelow(kBuckets));
  }
  return std::nullopt;
}

}  // namespace gradwire
