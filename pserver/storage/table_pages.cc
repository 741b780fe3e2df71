// The part of Table that reads and writes pages.

#include <algorithm>
#include <bit>

#include "pserver/storage/sort.h"
#include "pserver/storage/table.h"

namespace gradwire {

void Table::FillPage(RowPage& page, RawVector<float*> rows, int64_t steps, DiskReads& reads) const {
  constexpr size_t kAhead = 32;
  const v1::RowPage& header = page.header;
  const Records& records = header.candidates() ? candidates_ : rows_;
  page.header.set_count(rows.size());
  page.ages.assign(header.training() ? rows.size() : 0, 0);
  for (size_t i = 0; stamped_ && i < page.ages.size(); ++i) {
    if (i + kAhead < rows.size()) __builtin_prefetch(rows[i + kAhead] + records.stamp_offset());
    page.ages[i] = steps - records.LastSeen(rows[i]);
  }
  const size_t size = RowPage::RecordSize(header, spec_);
  page.records.resize(rows.size() * size);
  if (size == 0) return;
  const bool is_verbatim = header.candidates() || format_.IsLikePage(header);
  const auto copy = [=, format = format_, to = page.records.data()](size_t i, const float* row) {
    is_verbatim ? void(std::copy_n(row, size, to + i * size))
                : format.ToPage(header, row, to + i * size);
  };
  if (records.store().uses_disk()) {
    records.store().Locate(absl::MakeSpan(rows), RowStore::kScan, reads, copy);
    // A snapshot's last pages are filled after it has thawed.
    reads.Keep(records.FrozenLease());
  }
  const size_t last = header.candidates() ? 0 : format_.size() - 1;
  for (size_t i = 0; i < rows.size(); ++i) {
    if (const float* soon = i + kAhead < rows.size() ? rows[i + kAhead] : nullptr) {
      for (const size_t at : {size_t{0}, last / 2, last}) __builtin_prefetch(soon + at);
    }
    if (rows[i] != nullptr) copy(i, rows[i]);
  }
}

RowPage Table::ReadPage(const v1::RowPage& wanted, DiskReads& reads) const {
  const Records& records = wanted.candidates() ? candidates_ : rows_;
  const size_t most = std::max(1u, wanted.count());
  // Each has an id above its record's address. Highway 1.0 mixes up the values of its own pairs
  // when a key is all ones.
  std::vector<hwy::uint128_t> entries;
  entries.reserve(records.map().size(wanted.bucket()));
  records.map().ForEach(wanted.bucket(), [&](uint64_t id, const float* record) {
    if (id >= wanted.first() && records.AliveAt(steps_, record))
      entries.push_back({.lo = std::bit_cast<uintptr_t>(record), .hi = id});
  });
  if (entries.size() > most) {
    std::ranges::nth_element(entries, entries.begin() + most, {}, &hwy::uint128_t::hi);
    entries.resize(most);
  }
  Sort(absl::MakeSpan(entries));
  RowPage page{wanted, RawVector<uint64_t>(entries.size())};
  RawVector<float*> rows(entries.size());
  for (size_t i = 0; i < entries.size(); ++i) {
    page.ids[i] = entries[i].hi;
    rows[i] = std::bit_cast<float*>(entries[i].lo);
  }
  page.header.set_last(page.ids.size() < most ? UINT64_MAX : page.ids.back());
  FillPage(page, std::move(rows), steps_, reads);
  return page;
}

RawVector<uint64_t> Table::FrozenIds(Range buckets, bool candidates) const {
  return (candidates ? candidates_ : rows_).FrozenIds(buckets, frozen_steps_);
}

RowPage Table::ReadFrozen(const v1::RowPage& header, absl::Span<const uint64_t> ids,
                          DiskReads& reads) const {
  const Records& records = header.candidates() ? candidates_ : rows_;
  RawVector<float*> rows(ids.size());
  records.FindFrozen(ids, rows.data());
  RowPage page{header};
  page.ids.reserve(ids.size());
  for (size_t i = 0; i < ids.size(); ++i) {
    const bool alive = records.AliveAt(frozen_steps_, rows[i]);
    if (alive) rows[page.ids.size()] = rows[i];
    (alive ? page.ids : page.removed).push_back(ids[i]);
  }
  rows.resize(page.ids.size());
  page.header.set_removed(page.removed.size());
  FillPage(page, std::move(rows), frozen_steps_, reads);
  return page;
}

void Table::EraseAbsent(Records& records, const RowPage& page) {
  const v1::RowPage& header = page.header;
  std::vector<uint64_t> gone;
  for (const uint64_t id : page.removed) {
    if (records.map().Find(id) != nullptr) gone.push_back(id);
  }
  if (!header.changes()) {
    records.map().ForEach(header.bucket(), [&](uint64_t id, const float* record) {
      if (id < header.first() || id > header.last()) return;
      if (!records.AliveAt(steps_, record) || !std::ranges::binary_search(page.ids, id))
        gone.push_back(id);
    });
  }
  Erase(records, gone);
}

absl::Status Table::WritePage(const RowPage& page) {
  const v1::RowPage& header = page.header;
  Records& records = header.candidates() ? candidates_ : rows_;
  if (log_) log_->Replace(header.bucket());
  records.Preserve(page.ids);
  EraseAbsent(records, page);
  RawVector<float*> found(page.ids.size()), rows(page.ids.size(), nullptr);
  records.map().Find(page.ids, found.data());
  // A page that lacks a part of its rows leaves that part as it is.
  const bool is_whole = header.weights() && header.training();
  if (!is_whole) GW_RETURN_IF_ERROR(records.store().Open(absl::MakeSpan(rows = found)));
  GW_RETURN_IF_ERROR(records.Reserve(header.bucket(), page.ids.size()));
  const size_t size = RowPage::RecordSize(header, spec_);
  for (size_t i = 0; i < page.ids.size(); ++i) {
    if (rows[i] == nullptr) {
      GW_ASSIGN_OR_RETURN(const Records::Created created, records.Create(page.ids[i], found[i]));
      found[i] = created.record;
      rows[i] = created.contents;
      if (!is_whole) std::fill_n(rows[i], format_.size(), 0.0f);
      records.Stamp(found[i], steps_);
    }
    const float* const given = page.records.data() + i * size;
    header.candidates() ? void(std::copy_n(given, size, rows[i]))
                        : format_.FromPage(header, given, rows[i]);
    if (header.training()) records.Stamp(found[i], steps_ - static_cast<int64_t>(page.ages[i]));
  }
  return absl::OkStatus();
}

void Table::DropBucket(uint32_t bucket) {
  if (log_ && CountIds({bucket, bucket + 1}) > 0) log_->Replace(bucket);
  rows_.EraseBucket(bucket);
  candidates_.EraseBucket(bucket);
}

size_t Table::CountIds(Range buckets) const {
  size_t count = 0;
  for (size_t bucket = buckets.begin; bucket < buckets.end; ++bucket)
    count += rows_.map().size(bucket) + candidates_.map().size(bucket);
  return count;
}

Stripes Table::ChooseStripes() const {
  size_t largest = 0;
  for (size_t bucket = 0; bucket < kBuckets; ++bucket)
    largest = std::max(largest, CountIds({bucket, bucket + 1}));
  return Stripes(largest);
}

ChangeLog Table::RestartLog() {
  const ChangeLog empty(ChooseStripes());
  return std::exchange(log_, empty).value_or(empty);
}

size_t Table::CountChanges() {
  if (!log_) return CountIds({0, kBuckets});
  return log_->EstimateCount([this](Range buckets) { return CountIds(buckets); });
}

void Table::Freeze() {
  frozen_stripes_ = ChooseStripes();
  rows_.Freeze(frozen_stripes_);
  if (CountsSightings(spec_)) candidates_.Freeze(frozen_stripes_);
  frozen_steps_ = steps_;
}

absl::Status Table::ThawBelow(uint32_t bucket) {
  absl::Status status = rows_.ThawBelow(bucket);
  status.Update(candidates_.ThawBelow(bucket));
  return status;
}

}  // namespace gradwire
