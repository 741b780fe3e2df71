#include "pserver/storage/table.h"

#include <algorithm>
#include <atomic>
#include <cmath>
#include <cstring>

#include "common/plan/limits.h"
#include "common/tensor/random_fill.h"

namespace gradwire {
namespace {

// So many rows are read or made together. They fit in the cache, and their misses overlap.
constexpr size_t kRun = 512;

// Asks for two places in a row that will be used soon.
void PrefetchAhead(absl::Span<float* const> rows, size_t i, size_t offset) {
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

Table::Table(v1::TableSpec spec, const BufferPool& pool, Options options)
    : spec_(std::move(spec)),
      width_(spec_.width()),
      format_(spec_),
      expire_after_(spec_.limits().expire_after()),
      stamped_(expire_after_ != 0 || spec_.limits().max_rows() != 0),
      remembered_ids_(options.remembered_ids),
      rows_(options.store ? std::move(options.store) : std::make_unique<RowStore>(format_.size()),
            stamped_, expire_after_, pool),
      candidates_(std::make_unique<RowStore>(1), stamped_, expire_after_, pool) {}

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
    rows_.map().Find(ids.subspan(first, count), rows + first);
  });
}

const RawVector<float*>* Table::Recall(absl::Span<const uint64_t> ids) const {
  for (const Found& found : found_) {
    if (found.erasures == rows_.map().erasures() && ids == absl::MakeConstSpan(found.ids))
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

void Table::DropExpired(absl::Span<float*> rows) const {
  for (size_t i = 0; expire_after_ != 0 && i < rows.size(); ++i) {
    PrefetchAhead(rows, i, rows_.stamp_offset());
    if (!rows_.AliveAt(steps_, rows[i])) rows[i] = nullptr;
  }
}

void Table::Read(absl::Span<const uint64_t> ids, bool training, float* values,
                 DiskReads& reads) const {
  Found spare;
  Found& found = ids.size() > remembered_ids_ ? spare : found_[finds_++ % found_.size()];
  found.ids.assign(ids.begin(), ids.end());
  found.rows.resize(ids.size());
  found.erasures = rows_.map().erasures();
  Find(ids, found.rows.data());
  RawVector<float*> rows = found.rows;
  DropExpired(absl::MakeSpan(rows));
  rows_.store().Locate(
      absl::MakeSpan(rows), RowStore::kTrainer, reads,
      [this, values](size_t i, const float* row) { format_.ReadValues(row, values + i * width_); });
  const bool initial = training && !CountsSightings(spec_);
  threads_.ForRanges(ids.size(), [&](size_t first, size_t count) {
    for (size_t i = first; i < first + count; i += kRun) {
      ReadFound(ids.subspan(i, std::min(kRun, first + count - i)), &rows[i], initial,
                values + i * width_);
    }
  });
}

void Table::PrepareRead(absl::Span<const uint64_t> ids, DiskReads& reads) const {
  if (!rows_.store().uses_disk()) return;
  RawVector<float*> rows(ids.size());
  Find(ids, rows.data());
  DropExpired(absl::MakeSpan(rows));
  rows_.store().Locate(absl::MakeSpan(rows), RowStore::kAhead, reads, nullptr);
}

void Table::ReadFound(absl::Span<const uint64_t> ids, const float* const* rows, bool initial,
                      float* values) const {
  const auto live = PositionsWhere(ids.size(), [&](size_t i) { return rows[i] != nullptr; });
  for (const size_t i : live) {
    __builtin_prefetch(rows[i]);
    __builtin_prefetch(rows[i] + format_.value_size() - 1);
  }
  const auto absent = PositionsWhere(ids.size(), [&](size_t i) { return rows[i] == nullptr; });
  const RawVector<float> fresh =
      initial ? InitialValues(ids, absent) : RawVector<float>(absent.size() * width_, 0);
  for (size_t i = 0; i < absent.size(); ++i)
    format_.CopyValues(&fresh[i * width_], values + absent[i] * width_);
  for (const size_t i : live) format_.ReadValues(rows[i], values + i * width_);
}

v1::TableCount Table::Count(absl::Span<const uint32_t> buckets) const {
  const auto count = [&](const Records& records) {
    uint64_t alive = 0;
    for (const uint32_t bucket : buckets) {
      if (expire_after_ == 0) {
        alive += records.map().size(bucket);
        continue;
      }
      records.map().ForEach(
          bucket, [&](uint64_t, const float* record) { alive += records.AliveAt(steps_, record); });
    }
    return alive;
  };
  v1::TableCount counts;
  counts.set_rows(count(rows_));
  counts.set_candidates(count(candidates_));
  counts.set_bytes(bytes());
  rows_.store().AddTo(counts, counts.rows());
  return counts;
}

absl::StatusOr<bool> Table::Admit(uint64_t id, uint32_t sightings) {
  const float* const candidate = candidates_.map().Find(id);
  uint32_t count = 0;
  if (candidates_.AliveAt(steps_, candidate)) std::memcpy(&count, candidate, sizeof count);
  if (uint64_t{count} + sightings >= spec_.limits().admit_after()) {
    if (candidate != nullptr) candidates_.Erase(id);
    return true;
  }
  GW_ASSIGN_OR_RETURN(const Records::Created created, candidates_.Create(id, candidate));
  count += sightings;
  std::memcpy(created.contents, &count, sizeof count);
  candidates_.Stamp(created.record, steps_ + 1);
  return false;
}

absl::Status Table::AddMissingRows(const Rows& gradients, RawVector<float*>& rows) {
  RawVector<uint32_t> missing = PositionsWhere(rows.size(), [&](size_t i) {
    if (stamped_) PrefetchAhead(rows, i, rows_.stamp_offset());
    return !rows_.AliveAt(steps_, rows[i]);
  });
  if (CountsSightings(spec_)) {
    for (const size_t i : std::exchange(missing, {})) {
      const uint32_t sightings = gradients.sightings.empty() ? 1 : gradients.sightings[i];
      GW_ASSIGN_OR_RETURN(const bool is_admitted, Admit(gradients.ids[i], sightings));
      is_admitted ? missing.push_back(i) : void(rows[i] = nullptr);
    }
  }
  for (size_t first = 0; first < missing.size(); first += kRun) {
    const auto run = absl::MakeConstSpan(missing).subspan(first, kRun);
    const RawVector<float> initial = InitialValues(gradients.ids, run);
    for (size_t i = 0; i < run.size(); ++i) {
      GW_ASSIGN_OR_RETURN(const Records::Created row,
                          rows_.Create(gradients.ids[run[i]], rows[run[i]]));
      format_.WriteValues(&initial[i * width_], row.contents);
      std::fill(row.contents + format_.value_size(), row.contents + format_.size(), 0.0f);
      rows[run[i]] = row.record;
    }
  }
  return absl::OkStatus();
}

void Table::LogChanges(absl::Span<const uint64_t> ids) {
  if (log_) log_->Add(ids, [this](Range buckets) { return CountIds(buckets); });
}

void Table::PrepareUpdate(absl::Span<const uint64_t> ids, absl::Span<const Term> terms,
                          DiskReads& reads) const {
  if (!rows_.store().uses_disk()) return;
  RawVector<float*> rows = FindAgain(ids, terms);
  DropExpired(absl::MakeSpan(rows));
  rows_.store().Locate(absl::MakeSpan(rows), RowStore::kBeforeUpdate, reads, nullptr);
}

absl::StatusOr<bool> Table::Update(const UpdateRule& rule, uint64_t number, const Rows& gradients,
                                   float weight, absl::Span<const Term> terms) {
  RawVector<float*> rows = FindAgain(gradients.ids, terms);
  rows_.Preserve(gradients.ids, rows.data());
  candidates_.Preserve(gradients.ids);
  GW_RETURN_IF_ERROR(AddMissingRows(gradients, rows));
  LogChanges(gradients.ids);
  std::atomic<bool> finite = true;
  for (size_t i = 0; i < rows.size(); ++i) {
    if (rows[i] != nullptr) {
      rows_.Stamp(rows[i], steps_ + 1);
    } else if (!AllFinite(gradients.values.subspan(i * width_, width_))) {
      finite = false;
    }
  }
  GW_RETURN_IF_ERROR(rows_.store().Open(absl::MakeSpan(rows)));
  threads_.ForRanges(rows.size(), [&](size_t first, size_t count) {
    const WeightedGradient gradient{gradients.values.data() + first * width_, weight};
    const absl::Span<const uint64_t> ids = gradients.ids.subspan(first, count);
    if (!format_.Update({rule, number, gradient, ids, {rows.data() + first, count}}))
      finite = false;
  });
  return finite.load();
}

void Table::Erase(Records& records, absl::Span<const uint64_t> ids) {
  records.Preserve(ids);
  for (const uint64_t id : ids) records.Erase(id);
  LogChanges(ids);
}

void Table::Trim(Records& records, uint32_t bucket, bool sweep) {
  const uint64_t max_rows = spec_.limits().max_rows();
  const size_t share =
      max_rows == 0 ? SIZE_MAX : max_rows / kBuckets + (bucket < max_rows % kBuckets);
  const bool crowded = records.map().size(bucket) > share;
  if (!crowded && !sweep) return;
  std::vector<uint64_t> gone;
  std::vector<std::pair<int64_t, uint64_t>> by_age;
  records.map().ForEach(bucket, [&](uint64_t id, const float* record) {
    if (!records.AliveAt(steps_, record)) return gone.push_back(id);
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
