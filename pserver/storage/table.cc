#include "pserver/storage/table.h"

#include <algorithm>
#include <atomic>
#include <bit>
#include <cmath>
#include <cstring>

#include "common/plan/limits.h"
#include "common/tensor/random_fill.h"
#include "hwy/contrib/sort/vqsort.h"

namespace gradwire {
namespace {

// Asks for two places in a row that will be used soon.
void PrefetchAhead(const RawVector<float*>& rows, size_t i, size_t offset) {
  constexpr size_t kAhead = 24;
  if (i + kAhead >= rows.size() || rows[i + kAhead] == nullptr) return;
  __builtin_prefetch(rows[i + kAhead]);
  __builtin_prefetch(rows[i + kAhead] + offset);
}

}  // namespace

Table::Table(v1::TableSpec spec, const BufferPool& pool, size_t remembered_ids)
    : spec_(std::move(spec)),
      pool_(pool),
      width_(spec_.width()),
      format_(spec_),
      expire_after_(spec_.limits().expire_after()),
      stamped_(expire_after_ != 0 || spec_.limits().max_rows() != 0),
      remembered_ids_(remembered_ids),
      rows_(format_.size(), stamped_, pool),
      candidates_(1, stamped_, pool) {}

int64_t Table::Records::LastSeen(const float* record) const {
  int64_t step = 0;
  std::memcpy(&step, record + stamp, sizeof step);
  return step;
}

bool Table::AliveAt(int64_t steps, const Records& records, const float* record) const {
  return record != nullptr &&
         (expire_after_ == 0 || records.LastSeen(record) + expire_after_ > steps);
}

bool Table::Alive(const Records& records, const float* record) const {
  return AliveAt(steps_, records, record);
}

void Table::Stamp(const Records& records, float* record, int64_t step) const {
  if (stamped_) std::memcpy(record + records.stamp, &step, sizeof step);
}

void Table::FillInitial(uint64_t id, float* values) const {
  std::fill_n(values, width_, spec_.constant());
  if (spec_.uniform() > 0) AddUniform(RandomAt(spec_.key(), id), spec_.uniform(), {values, width_});
  format_.Round(values);
}

Table::Found& Table::Find(absl::Span<const uint64_t> ids, bool may_be_old, Found& spare) const {
  for (Found& found : found_) {
    if (may_be_old && found.erasures == rows_.map.erasures() &&
        ids == absl::MakeConstSpan(found.ids)) {
      return found;
    }
  }
  Found& found = ids.size() > remembered_ids_ ? spare : found_[finds_++ % found_.size()];
  found.ids.assign(ids.begin(), ids.end());
  found.rows.resize(ids.size());
  found.erasures = rows_.map.erasures();
  threads_.ForRanges(ids.size(), [&](size_t first, size_t count) {
    rows_.map.Find(ids.subspan(first, count), found.rows.data() + first);
  });
  return found;
}

void Table::Read(absl::Span<const uint64_t> ids, bool training, float* values) const {
  const bool initial = training && !CountsSightings(spec_);
  Found spare;
  const RawVector<float*>& rows = Find(ids, false, spare).rows;
  threads_.ForRanges(ids.size(), [&](size_t first, size_t count) {
    for (size_t i = first; i < first + count; ++i) {
      PrefetchAhead(rows, i, stamped_ ? rows_.stamp : format_.value_size() - 1);
      float* const row = values + i * width_;
      if (Alive(rows_, rows[i])) {
        format_.ReadValues(rows[i], row);
      } else if (initial) {
        FillInitial(ids[i], row);
      } else {
        std::fill_n(row, width_, 0.0f);
      }
    }
  });
}

void Table::Freeze() {
  for (Records* records : {&rows_, &candidates_}) records->frozen.emplace(records->size + 1, pool_);
  frozen_steps_ = steps_;
  thawed_ = 0;
  frozen_status_ = absl::OkStatus();
}

absl::Status Table::ThawBelow(uint32_t bucket) {
  thawed_ = bucket;
  if (bucket == kBuckets) {
    rows_.frozen.reset();
    candidates_.frozen.reset();
  }
  return frozen_status_;
}

void Table::Preserve(Records& records, uint64_t id) {
  if (!records.frozen || BucketOf(id) < thawed_ || records.frozen->Find(id) != nullptr) return;
  const absl::StatusOr<float*> copy = records.frozen->Insert(id);
  if (!copy.ok()) return frozen_status_.Update(copy.status());
  const float* record = records.map.Find(id);
  if (record != nullptr) std::copy_n(record, records.size, *copy);
  (*copy)[records.size] = record != nullptr;
}

void Table::Erase(Records& records, absl::Span<const uint64_t> ids) {
  for (const uint64_t id : ids) {
    Preserve(records, id);
    records.map.Erase(id);
  }
}

Table::Found Table::Lowest(const Records& records, const RowScan& scan, bool frozen) const {
  // Each has an id above its record's address. Highway 1.0 mixes up the values of its own pairs
  // when a key is all ones.
  std::vector<hwy::uint128_t> entries;
  const auto add = [&](uint64_t id, const float* record) {
    if (id >= scan.first && AliveAt(frozen ? frozen_steps_ : steps_, records, record))
      entries.push_back({.lo = std::bit_cast<uintptr_t>(record), .hi = id});
  };
  const RecordMap* copies = frozen && records.frozen ? &*records.frozen : nullptr;
  records.map.ForEach(scan.bucket, [&](uint64_t id, const float* record) {
    if (copies == nullptr || copies->Find(id) == nullptr) add(id, record);
  });
  if (copies != nullptr) {
    copies->ForEach(scan.bucket, [&](uint64_t id, const float* copy) {
      add(id, copy[records.size] != 0 ? copy : nullptr);
    });
  }
  if (entries.empty()) return {};
  if (entries.size() > scan.count) {
    std::ranges::nth_element(entries, entries.begin() + scan.count, {}, &hwy::uint128_t::hi);
    entries.resize(scan.count);
  }
  hwy::Sorter()(entries.data(), entries.size(), hwy::SortAscending());
  Found lowest;
  for (const auto [address, id] : entries) {
    lowest.ids.push_back(id);
    lowest.rows.push_back(std::bit_cast<float*>(address));
  }
  return lowest;
}

RowPage Table::ReadPage(const v1::RowPage& wanted, bool frozen) const {
  const Records& records = wanted.candidates() ? candidates_ : rows_;
  const uint32_t most = std::max(1u, wanted.count());
  const size_t size = RowPage::RecordSize(wanted, spec_);
  Found lowest = Lowest(records, {0, wanted.bucket(), wanted.first(), most}, frozen);
  RowPage page{wanted, std::move(lowest.ids)};
  page.header.set_count(page.ids.size());
  page.header.set_last(page.ids.size() < most ? UINT64_MAX : page.ids.back());
  page.records.resize(page.ids.size() * size);
  for (size_t i = 0; i < page.ids.size(); ++i) {
    PrefetchAhead(lowest.rows, i, records.size - 1);
    const float* record = lowest.rows[i];
    float* const copy = page.records.data() + i * size;
    if (wanted.candidates()) {
      std::copy_n(record, size, copy);
    } else {
      format_.ToPage(wanted, record, copy);
    }
    if (wanted.training())
      page.ages.push_back(stamped_ ? (frozen ? frozen_steps_ : steps_) - records.LastSeen(record)
                                   : 0);
  }
  return page;
}

absl::Status Table::WritePage(const RowPage& page) {
  const v1::RowPage& header = page.header;
  Records& records = header.candidates() ? candidates_ : rows_;
  std::vector<uint64_t> gone;
  bool all_new = true;
  records.map.ForEach(header.bucket(), [&](uint64_t id, const float* record) {
    if (id < header.first() || id > header.last()) return;
    all_new = false;
    if (!Alive(records, record) || !std::binary_search(page.ids.begin(), page.ids.end(), id)) {
      gone.push_back(id);
    }
  });
  for (const uint64_t id : page.ids) Preserve(records, id);
  Erase(records, gone);
  GW_RETURN_IF_ERROR(records.map.Reserve(header.bucket(), page.ids.size()));
  const size_t size = RowPage::RecordSize(header, spec_);
  for (size_t i = 0; i < page.ids.size(); ++i) {
    float* record = all_new ? nullptr : records.map.Find(page.ids[i]);
    if (record == nullptr) {
      GW_ASSIGN_OR_RETURN(record, records.map.Insert(page.ids[i]));
      if (!header.weights() || !header.training())
        std::memset(record, 0, records.stamp * sizeof(float));
      Stamp(records, record, steps_);
    }
    const float* const given = page.records.data() + i * size;
    if (header.candidates()) {
      std::copy_n(given, size, record);
    } else {
      format_.FromPage(header, given, record);
    }
    if (header.training()) Stamp(records, record, steps_ - static_cast<int64_t>(page.ages[i]));
  }
  return absl::OkStatus();
}

void Table::DropBucket(uint32_t bucket) {
  rows_.map.EraseBucket(bucket);
  candidates_.map.EraseBucket(bucket);
}

v1::TableCount Table::Count(absl::Span<const uint32_t> buckets) const {
  const auto count = [&](const Records& records) {
    uint64_t alive = 0;
    for (const uint32_t bucket : buckets) {
      if (expire_after_ == 0) {
        alive += records.map.size(bucket);
        continue;
      }
      records.map.ForEach(bucket,
                          [&](uint64_t, const float* record) { alive += Alive(records, record); });
    }
    return alive;
  };
  v1::TableCount counts;
  counts.set_rows(count(rows_));
  counts.set_candidates(count(candidates_));
  counts.set_bytes(bytes());
  return counts;
}

absl::StatusOr<float*> Table::LiveRow(uint64_t id) {
  GW_ASSIGN_OR_RETURN(const auto found, rows_.map.FindOrInsert(id));
  const auto [row, is_new] = found;
  if (!is_new && Alive(rows_, row)) return row;
  initial_values_.resize(width_);
  FillInitial(id, initial_values_.data());
  format_.WriteValues(initial_values_.data(), row);
  std::fill(row + format_.value_size(), row + format_.size(), 0.0f);
  return row;
}

absl::StatusOr<float*> Table::Admit(uint64_t id, uint32_t sightings) {
  if (CountsSightings(spec_) && !Alive(rows_, rows_.map.Find(id))) {
    float* candidate = candidates_.map.Find(id);
    uint32_t count = 0;
    if (Alive(candidates_, candidate)) std::memcpy(&count, candidate, sizeof count);
    if (uint64_t{count} + sightings < spec_.limits().admit_after()) {
      if (candidate == nullptr) {
        GW_ASSIGN_OR_RETURN(candidate, candidates_.map.Insert(id));
      }
      count += sightings;
      std::memcpy(candidate, &count, sizeof count);
      Stamp(candidates_, candidate, steps_ + 1);
      return nullptr;
    }
    if (candidate != nullptr) candidates_.map.Erase(id);
  }
  return LiveRow(id);
}

absl::StatusOr<bool> Table::Update(const UpdateRule& rule, uint64_t number, const Rows& gradients,
                                   float weight) {
  for (size_t i = 0; rows_.frozen && i < gradients.ids.size(); ++i) {
    Preserve(rows_, gradients.ids[i]);
    if (CountsSightings(spec_)) Preserve(candidates_, gradients.ids[i]);
  }
  std::atomic<bool> finite = true;
  Found spare;
  RawVector<float*>& rows = Find(gradients.ids, true, spare).rows;
  for (size_t i = 0; i < rows.size(); ++i) {
    if (stamped_) PrefetchAhead(rows, i, rows_.stamp);
    if (!Alive(rows_, rows[i])) {
      const uint32_t sightings = gradients.sightings.empty() ? 1 : gradients.sightings[i];
      GW_ASSIGN_OR_RETURN(rows[i], Admit(gradients.ids[i], sightings));
    }
    if (rows[i] != nullptr) {
      Stamp(rows_, rows[i], steps_ + 1);
    } else if (!AllFinite(gradients.values.subspan(i * width_, width_))) {
      finite = false;
    }
  }
  threads_.ForRanges(rows.size(), [&](size_t first, size_t count) {
    const WeightedGradient gradient{gradients.values.data() + first * width_, weight};
    const absl::Span<const uint64_t> ids = gradients.ids.subspan(first, count);
    if (!format_.Update({rule, number, gradient, ids, {rows.data() + first, count}}))
      finite = false;
  });
  return finite.load();
}

void Table::Trim(Records& records, uint32_t bucket, bool sweep) {
  const uint64_t max_rows = spec_.limits().max_rows();
  const size_t share =
      max_rows == 0 ? SIZE_MAX : max_rows / kBuckets + (bucket < max_rows % kBuckets);
  const bool crowded = records.map.size(bucket) > share;
  if (!crowded && !sweep) return;
  std::vector<uint64_t> gone;
  std::vector<std::pair<int64_t, uint64_t>> by_age;
  records.map.ForEach(bucket, [&](uint64_t id, const float* record) {
    if (!Alive(records, record)) return gone.push_back(id);
    if (crowded) by_age.emplace_back(records.LastSeen(record), id);
  });
  if (by_age.size() > share) {
    // More than need be, so that a full table is not searched at every step.
    const auto kept = by_age.end() - (share - share / 8);
    std::nth_element(by_age.begin(), kept, by_age.end());
    for (auto old = by_age.begin(); old != kept; ++old) gone.push_back(old->second);
  }
  Erase(records, gone);
}

void Table::Settle(uint64_t steps) {
  const bool sweeps =
      std::exchange(steps_, steps) != static_cast<int64_t>(steps) && expire_after_ != 0;
  // Each bucket is swept four times in a row's life, and they take turns.
  const uint64_t period = expire_after_ / 4 + 1;
  for (uint32_t bucket = 0; stamped_ && bucket < kBuckets; ++bucket) {
    const bool sweep = sweeps && (steps + bucket * period / kBuckets) % period == 0;
    Trim(rows_, bucket, sweep);
    Trim(candidates_, bucket, sweep);
  }
}

}  // namespace gradwire
