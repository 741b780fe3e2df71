#include "pserver/storage/records.h"

namespace gradwire {

Records::Records(std::unique_ptr<RowStore> store, bool stamped, int64_t expire_after,
                 const BufferPool& pool)
    : store_(std::move(store)),
      stamped_(stamped),
      expire_after_(expire_after),
      stamp_(store_->record_size()),
      size_(stamp_ + (stamped ? sizeof(int64_t) / sizeof(float) : 0)),
      pool_(pool),
      map_(size_, pool) {}

absl::StatusOr<Records::Created> Records::Create(uint64_t id, const float* old) {
  if (old != nullptr) store_->Destroy(old);
  GW_ASSIGN_OR_RETURN(float* const record, map_.FindOrInsert(id));
  const absl::StatusOr<float*> contents = store_->Create(id, record);
  if (contents.ok()) return Created{record, *contents};
  map_.Erase(id);
  return contents.status();
}

void Records::Erase(uint64_t id) {
  if (store_->uses_disk()) store_->Destroy(map_.Find(id));
  map_.Erase(id);
}

void Records::EraseBucket(uint32_t bucket) {
  if (store_->uses_disk())
    map_.ForEach(bucket, [&](uint64_t, const float* record) { store_->Destroy(record); });
  map_.EraseBucket(bucket);
}

void Records::Freeze(Stripes stripes) {
  ThawBelow(kBuckets).IgnoreError();
  copies_.emplace(size_ + 1, pool_, stripes);
  size_t ids = 0;
  for (uint32_t bucket = 0; bucket < kBuckets; ++bucket) ids += map_.size(bucket);
  copied_.emplace(ids);
  lease_ = store_->Lease();
  thawed_ = 0;
  frozen_status_ = absl::OkStatus();
}

void Records::Preserve(absl::Span<const uint64_t> ids) {
  if (!copies_) return;
  RawVector<float*> records(ids.size());
  map_.Find(ids, records.data());
  Preserve(ids, records.data());
}

void Records::Preserve(absl::Span<const uint64_t> ids, const float* const* records) {
  if (!copies_) return;
  constexpr size_t kAhead = 16;
  for (size_t i = 0; i < ids.size(); ++i) {
    if (i + kAhead < ids.size()) __builtin_prefetch(records[i + kAhead]);
    if (BucketOf(ids[i]) < thawed_ || FindCopy(ids[i]) != nullptr) continue;
    const absl::StatusOr<float*> copy = copies_->FindOrInsert(ids[i]);
    if (!copy.ok()) return frozen_status_.Update(copy.status());
    copied_->Add(ids[i]);
    (*copy)[size_] = kOfNothing;
    if (records[i] == nullptr) continue;
    const absl::StatusOr<bool> needs_destroy = store_->Copy(ids[i], records[i], *copy);
    if (!needs_destroy.ok()) return frozen_status_.Update(needs_destroy.status());
    std::copy(records[i] + stamp_, records[i] + size_, *copy + stamp_);
    (*copy)[size_] = *needs_destroy ? kNeedsDestroy : kPlain;
  }
}

absl::Status Records::ThawBelow(uint32_t bucket) {
  thawed_ = bucket;
  if (bucket < kBuckets || !copies_) return frozen_status_;
  const Stripes& stripes = copies_->stripes();
  for (uint32_t stripe = 0; store_->uses_disk() && stripe < stripes.count(); ++stripe) {
    copies_->ForEach(stripes.BucketsIn(stripe).begin, [&](uint64_t, const float* copy) {
      if (int(copy[size_]) == kNeedsDestroy) store_->Destroy(copy);
    });
  }
  copies_.reset();
  copied_.reset();
  lease_.reset();
  return frozen_status_;
}

void Records::FindFrozen(absl::Span<const uint64_t> ids, float** records) const {
  map_.Find(ids, records);
  if (!copies_ || copies_->bytes() == 0) return;
  for (size_t i = 0; i < ids.size(); ++i) {
    if (float* const copy = FindCopy(ids[i]))
      records[i] = int(copy[size_]) == kOfNothing ? nullptr : copy;
  }
}

RawVector<uint64_t> Records::FrozenIds(Range buckets, int64_t steps) const {
  const bool has_copies = copies_ && copies_->size(buckets.begin) > 0;
  RawVector<uint64_t> ids;
  for (size_t bucket = buckets.begin; bucket < buckets.end; ++bucket) {
    map_.ForEach(bucket, [&](uint64_t id, const float* record) {
      if ((!has_copies || FindCopy(id) == nullptr) && AliveAt(steps, record)) ids.push_back(id);
    });
  }
  if (!has_copies) return ids;
  copies_->ForEach(buckets.begin, [&](uint64_t id, const float* copy) {
    if (buckets.contains(BucketOf(id)) && int(copy[size_]) != kOfNothing && AliveAt(steps, copy))
      ids.push_back(id);
  });
  return ids;
}

}  // namespace gradwire
