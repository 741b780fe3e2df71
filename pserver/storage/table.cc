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

// So many rows are read or made together. They fit in the cache, and their misses overlap.
constexpr size_t kRun = 512;

// Asks for two places in a row that will be used soon.
void PrefetchAhead(const RawVector<float*>& rows, size_t i, size_t offset) {
  constexpr size_t kAhead = 24;
  if (i + kAhead >= rows.size() || rows[i + kAhead] == nullptr) return;
  __builtin_prefetch(rows[i + kAhead]);
  __builtin_prefetch(rows[i + kAhead] + offset);
}

// The positions below `count` for which `holds` is true. It takes no branch, for conditions that
// the processor could not foresee.
template <typename Condition>
RawVector<uint32_t> PositionsWhere(size_t count, Condition holds) {
  RawVector<uint32_t> positions(count);
  size_t size = 0;
  for (size_t i = 0; i < count; ++i) {
    positions[size] = i;
    size += holds(i);
  }
  positions.resize(size);
  return positions;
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
  if (expire_after_ == 0) return record != nullptr;
  return record != nullptr && records.LastSeen(record) + expire_after_ > steps;
}

bool Table::Alive(const Records& records, const float* record) const {
  return AliveAt(steps_, records, record);
}

void Table::Stamp(const Records& records, float* record, int64_t step) const {
  if (stamped_) std::memcpy(record + records.stamp, &step, sizeof step);
}

RawVector<float> Table::InitialValues(absl::Span<const uint64_t> ids,
                                      absl::Span<const uint32_t> positions) const {
  RawVector<float> values(positions.size() * width_, spec_.constant());
  if (spec_.uniform() > 0) {
    RawVector<uint64_t> keys(positions.size());
    for (size_t i = 0; i < keys.size(); ++i) keys[i] = RandomAt(spec_.key(), ids[positions[i]]);
    AddUniformToRows(keys, spec_.uniform(), absl::MakeSpan(values));
  }
  format_.Round(absl::MakeSpan(values));
  return values;
}

void Table::Find(absl::Span<const uint64_t> ids, float** rows) const {
  threads_.ForRanges(ids.size(), [&](size_t first, size_t count) {
    rows_.map.Find(ids.subspan(first, count), rows + first);
  });
}

const RawVector<float*>* Table::Recall(absl::Span<const uint64_t> ids) const {
  for (const Found& found : found_) {
    if (found.erasures == rows_.map.erasures() && ids == absl::MakeConstSpan(found.ids))
      return &found.rows;
  }
  return nullptr;
}

RawVector<float*> Table::FindAgain(absl::Span<const uint64_t> ids,
                                   absl::Span<const Term> terms) const {
  const RawVector<float*>* const whole = terms.empty() ? Recall(ids) : nullptr;
  RawVector<float*> rows = whole ? *whole : RawVector<float*>(ids.size(), nullptr);
  for (const Term& term : terms) {
    const RawVector<float*>* const known = Recall(term.ids);
    for (size_t i = 0; known && i < known->size(); ++i) rows[term.positions[i]] = (*known)[i];
  }
  const auto unknown = PositionsWhere(rows.size(), [&](size_t i) { return rows[i] == nullptr; });
  Found rest{RawVector<uint64_t>(unknown.size()), RawVector<float*>(unknown.size())};
  for (size_t i = 0; i < unknown.size(); ++i) rest.ids[i] = ids[unknown[i]];
  Find(rest.ids, rest.rows.data());
  for (size_t i = 0; i < unknown.size(); ++i) rows[unknown[i]] = rest.rows[i];
  return rows;
}

void Table::Read(absl::Span<const uint64_t> ids, bool training, float* values) const {
  Found spare;
  Found& found = ids.size() > remembered_ids_ ? spare : found_[finds_++ % found_.size()];
  found.ids.assign(ids.begin(), ids.end());
  found.rows.resize(ids.size());
  found.erasures = rows_.map.erasures();
  Find(ids, found.rows.data());
  const bool initial = training && !CountsSightings(spec_);
  threads_.ForRanges(ids.size(), [&](size_t first, size_t count) {
    for (size_t i = first; i < first + count; i += kRun) {
      ReadFound(ids.subspan(i, std::min(kRun, first + count - i)), &found.rows[i], initial,
                values + i * width_);
    }
  });
}

void Table::ReadFound(absl::Span<const uint64_t> ids, const float* const* rows, bool initial,
                      float* values) const {
  auto live = PositionsWhere(ids.size(), [&](size_t i) { return rows[i] != nullptr; });
  const size_t last = stamped_ ? rows_.stamp : format_.value_size() - 1;
  for (const size_t i : live) {
    __builtin_prefetch(rows[i]);
    __builtin_prefetch(rows[i] + last);
  }
  const auto absent = PositionsWhere(ids.size(), [&](size_t i) { return !Alive(rows_, rows[i]); });
  if (expire_after_ != 0) std::erase_if(live, [&](size_t i) { return !Alive(rows_, rows[i]); });
  const RawVector<float> fresh =
      initial ? InitialValues(ids, absent) : RawVector<float>(absent.size() * width_, 0);
  for (size_t i = 0; i < absent.size(); ++i)
    format_.CopyValues(&fresh[i * width_], values + absent[i] * width_);
  for (const size_t i : live) format_.ReadValues(rows[i], values + i * width_);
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
  const absl::StatusOr<float*> copy = records.frozen->FindOrInsert(id);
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
      GW_ASSIGN_OR_RETURN(record, records.map.FindOrInsert(page.ids[i]));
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

absl::StatusOr<bool> Table::Admit(uint64_t id, uint32_t sightings) {
  float* candidate = candidates_.map.Find(id);
  uint32_t count = 0;
  if (Alive(candidates_, candidate)) std::memcpy(&count, candidate, sizeof count);
  if (uint64_t{count} + sightings >= spec_.limits().admit_after()) {
    if (candidate != nullptr) candidates_.map.Erase(id);
    return true;
  }
  GW_ASSIGN_OR_RETURN(candidate, candidates_.map.FindOrInsert(id));
  count += sightings;
  std::memcpy(candidate, &count, sizeof count);
  Stamp(candidates_, candidate, steps_ + 1);
  return false;
}

absl::Status Table::AddMissingRows(const Rows& gradients, RawVector<float*>& rows) {
  RawVector<uint32_t> missing = PositionsWhere(rows.size(), [&](size_t i) {
    if (stamped_) PrefetchAhead(rows, i, rows_.stamp);
    return !Alive(rows_, rows[i]);
  });
  if (CountsSightings(spec_)) {
    for (const size_t i : std::exchange(missing, {})) {
      const uint32_t sightings = gradients.sightings.empty() ? 1 : gradients.sightings[i];
      GW_ASSIGN_OR_RETURN(const bool is_admitted, Admit(gradients.ids[i], sightings));
      if (is_admitted) missing.push_back(i);
      rows[i] = nullptr;
    }
  }
  for (size_t first = 0; first < missing.size(); first += kRun) {
    const auto run = absl::MakeConstSpan(missing).subspan(first, kRun);
    const RawVector<float> initial = InitialValues(gradients.ids, run);
    for (size_t i = 0; i < run.size(); ++i) {
      GW_ASSIGN_OR_RETURN(float* const row, rows_.map.FindOrInsert(gradients.ids[run[i]]));
      format_.WriteValues(&initial[i * width_], row);
      std::fill(row + format_.value_size(), row + format_.size(), 0.0f);
      rows[run[i]] = row;
    }
  }
  return absl::OkStatus();
}

absl::StatusOr<bool> Table::Update(const UpdateRule& rule, uint64_t number, const Rows& gradients,
                                   float weight, absl::Span<const Term> terms) {
  for (size_t i = 0; rows_.frozen && i < gradients.ids.size(); ++i) {
    Preserve(rows_, gradients.ids[i]);
    if (CountsSightings(spec_)) Preserve(candidates_, gradients.ids[i]);
  }
  RawVector<float*> rows = FindAgain(gradients.ids, terms);
  GW_RETURN_IF_ERROR(AddMissingRows(gradients, rows));
  std::atomic<bool> finite = true;
  for (size_t i = 0; i < rows.size(); ++i) {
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
