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

void Records::Freeze() {
  ThawBelow(kBuckets).IgnoreError();
  copies_.emplace(size_ + 1, pool_);
  lease_ = store_->Lease();
  thawed_ = 0;
  frozen_status_ = absl::OkStatus();
}

void Records::Preserve(absl::Span<const uint64_t> ids) {
  for (size_t i = 0; copies_ && i < ids.size(); ++i) {
    if (BucketOf(ids[i]) < thawed_ || copies_->Find(ids[i]) != nullptr) continue;
    const absl::StatusOr<float*> copy = copies_->FindOrInsert(ids[i]);
    if (!copy.ok()) return frozen_status_.Update(copy.status());
    (*copy)[size_] = kOfNothing;
    const float* const record = map_.Find(ids[i]);
    if (record == nullptr) continue;
    const absl::StatusOr<bool> needs_destroy = store_->Copy(ids[i], record, *copy);
    if (!needs_destroy.ok()) return frozen_status_.Update(needs_destroy.status());
    std::copy(record + stamp_, record + size_, *copy + stamp_);
    (*copy)[size_] = *needs_destroy ? kNeedsDestroy : kPlain;
  }
}

absl::Status Records::ThawBelow(uint32_t bucket) {
  thawed_ = bucket;
  if (bucket < kBuckets || !copies_) return frozen_status_;
  for (uint32_t each = 0; store_->uses_disk() && each < kBuckets; ++each) {
    copies_->ForEach(each, [&](uint64_t, const float* copy) {
      if (int(copy[size_]) == kNeedsDestroy) store_->Destroy(copy);
    });
  }
  copies_.reset();
  lease_.reset();
  return frozen_status_;
}

void Records::Find(absl::Span<const uint64_t> ids, bool frozen, float** records) const {
  map_.Find(ids, records);
  if (!frozen || !copies_ || copies_->bytes() == 0) return;
  RawVector<float*> copies(ids.size());
  copies_->Find(ids, copies.data());
  for (size_t i = 0; i < ids.size(); ++i) {
    if (copies[i]) records[i] = int(copies[i][size_]) == kOfNothing ? nullptr : copies[i];
  }
}

void Records::ForEach(uint32_t bucket, bool frozen, RecordMap::Visit visit) const {
  if (!frozen || !copies_ || copies_->size(bucket) == 0) return map_.ForEach(bucket, visit);
  map_.ForEach(bucket, [&](uint64_t id, const float* record) {
    if (copies_->Find(id) == nullptr) visit(id, record);
  });
  copies_->ForEach(bucket, [&](uint64_t id, const float* copy) {
    if (int(copy[size_]) != kOfNothing) visit(id, copy);
  });
}

}  // namespace gradwire
