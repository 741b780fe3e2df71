#include "pserver/storage/disk_tier.h"

#include <algorithm>

#include "common/rows/buckets.h"

namespace gradwire {

class DiskTier::Store : public RowStore {
 public:
  Store(DiskTier& tier, RowCache& cache, uint32_t table)
      : RowStore(1), tier_(tier), cache_(cache), table_(table) {}

  bool uses_disk() const override { return true; }

  absl::StatusOr<float*> Create(uint64_t id, float* record) override {
    GW_ASSIGN_OR_RETURN(RowHeader* const row, cache_.Add(record, table_ * kBuckets + BucketOf(id)));
    return row->contents();
  }

  void Destroy(const float* record) override { cache_.Remove(record); }

  absl::StatusOr<bool> Copy(uint64_t id, const float* record, float* copy) override {
    if (const std::optional<uint32_t> slot = cache_.SlotOf(record)) {
      RowCache::Refer(copy, *slot);
      return false;
    }
    GW_ASSIGN_OR_RETURN(float* const contents, Create(id, copy));
    std::copy_n(cache_.Find(record)->contents(), content_bytes() / sizeof(float), contents);
    return true;
  }

  std::shared_ptr<const void> Lease() const override { return cache_.file().Lease(); }

  void Locate(absl::Span<float*> rows, Purpose purpose, DiskReads& reads,
              const Deliver& deliver) override {
    std::vector<Miss> misses;
    const size_t first = reads.size();
    for (size_t i = 0; i < rows.size(); ++i) {
      Prefetch(rows, i);
      if (rows[i] == nullptr) continue;
      RowHeader* const row = cache_.Find(rows[i]);
      if (row == nullptr) {
        misses.push_back({i, cache_.SlotOf(rows[i]).value_or(0)});
        reads.Add(cache_.file().PlaceOf(misses.back().slot));
      } else if (purpose == kTrainer && row->ahead) {
        row->ahead = false;
        ++misses_;
      } else if (purpose == kTrainer) {
        row->uses = std::min(row->uses + 1, 3);
        ++hits_;
      }
      rows[i] = row == nullptr ? nullptr : row->contents();
    }
    if (misses.empty()) return;
    if (purpose == kTrainer) misses_ += misses.size();
    reads.Keep(Lease());
    // A scan's rows may be delivered on any thread, and after the store is gone.
    reads.Then([this, purpose, misses = std::move(misses), first, deliver](const DiskReads& read) {
      for (size_t i = 0; i < misses.size(); ++i) {
        const RowHeader& row = read[first + i];
        if (deliver) deliver(misses[i].position, row.contents());
        if (purpose != kScan)
          tier_.status_.Update(cache_.Restore(misses[i].slot, row, purpose == kAhead));
      }
    });
  }

  absl::Status Open(absl::Span<float*> rows) override {
    RawVector<float*> on_disk;
    for (float* const record : rows) {
      if (record != nullptr && cache_.Find(record) == nullptr) on_disk.push_back(record);
    }
    DiskReads reads;
    Locate(absl::MakeSpan(on_disk), kBeforeUpdate, reads, nullptr);
    tier_.status_.Update(reads.ReadAndDeliver());
    GW_RETURN_IF_ERROR(tier_.status_);
    for (size_t i = 0; i < rows.size(); ++i) {
      Prefetch(rows, i);
      if (rows[i] == nullptr) continue;
      RowHeader& row = *cache_.Find(rows[i]);
      cache_.MarkChanged(row);
      rows[i] = row.contents();
    }
    return absl::OkStatus();
  }

  void AddTo(v1::TableCount& count, uint64_t records) const override {
    const uint64_t in_memory = cache_.RowsInMemory(table_);
    count.set_bytes(count.bytes() + in_memory * cache_.row_bytes());
    count.set_disk_bytes((records - std::min(records, in_memory)) * cache_.row_bytes());
    count.set_hits(hits_);
    count.set_misses(misses_);
  }

 private:
  struct Miss {
    size_t position = 0;
    uint32_t slot = 0;
  };

  size_t content_bytes() const { return cache_.row_bytes() - sizeof(RowHeader); }

  // Asks for a handle that is far ahead, and for the row of a nearer one.
  void Prefetch(absl::Span<float* const> records, size_t i) const {
    constexpr size_t kDistance = 12;
    if (i + 2 * kDistance < records.size()) __builtin_prefetch(records[i + 2 * kDistance]);
    if (i + kDistance < records.size() && records[i + kDistance] != nullptr)
      __builtin_prefetch(cache_.Find(records[i + kDistance]), 1);
  }

  DiskTier& tier_;
  RowCache& cache_;
  const uint32_t table_;
  uint64_t hits_ = 0;
  uint64_t misses_ = 0;
};

DiskTier::DiskTier(std::string folder, uint64_t budget)
    : folder_(std::move(folder)),
      batch_bytes_(std::clamp<uint64_t>(budget / 32, 1, 8 << 20)),
      cache_bytes_(budget - std::min<uint64_t>(budget, 3 * batch_bytes_)) {}

std::unique_ptr<RowStore> DiskTier::NewStore(uint32_t table, size_t size) {
  // Such a row takes hardly more room than its handle would.
  if (size <= 2) return std::make_unique<RowStore>(size);
  if (!caches_.contains(size)) {
    const absl::StatusOr<std::shared_ptr<const ScratchFile>> file = ScratchFile::Create(folder_);
    status_.Update(file.status());
    // The first MakeRoom reports the error.
    if (!file.ok()) return std::make_unique<RowStore>(size);
    const size_t block_bytes = std::clamp<size_t>(batch_bytes_ / 8, 8 << 10, 128 << 10);
    caches_.try_emplace(size, *file, size, block_bytes, clock_);
  }
  return std::make_unique<Store>(*this, caches_.at(size), table);
}

absl::Status DiskTier::EndSpill() {
  if (!spilled_.valid()) return absl::OkStatus();
  GW_RETURN_IF_ERROR(std::exchange(spilled_, {}).get());
  spilling_->Spilled(std::move(spill_));
  return absl::OkStatus();
}

uint64_t DiskTier::BytesIn(RowCache::Queue queue) const {
  uint64_t bytes = 0;
  for (const auto& [size, cache] : caches_) bytes += cache.bytes(queue);
  return bytes;
}

void DiskTier::AwaitLateWrite(DiskReads& reads) const {
  if (is_late_) reads.After(spilled_);
}

absl::Status DiskTier::MakeRoom(absl::Duration patience) {
  is_late_ = false;
  while (status_.ok()) {
    const uint64_t on_probation = BytesIn(RowCache::kProbation);
    if (on_probation + BytesIn(RowCache::kMain) <= cache_bytes_) break;
    const RowCache::Queue queue =
        on_probation > cache_bytes_ / 8 ? RowCache::kProbation : RowCache::kMain;
    const auto begun = [queue](const auto& entry) { return entry.second.oldest(queue); };
    RowCache& oldest = std::ranges::min_element(caches_, {}, begun)->second;
    is_late_ = spilled_.valid() && patience != absl::InfiniteDuration() &&
               spilled_.wait_until(spill_begun_ + absl::ToChronoNanoseconds(patience)) ==
                   std::future_status::timeout;
    if (is_late_) break;
    if (status_ = EndSpill(); !status_.ok()) break;
    const absl::StatusOr<std::shared_ptr<RowCache::Spill>> spill =
        oldest.Evict(queue, batch_bytes_);
    if (status_ = spill.status(); !status_.ok()) break;
    spilling_ = &oldest;
    spill_ = *spill;
    const auto result = std::make_shared<std::promise<absl::Status>>();
    spilled_ = result->get_future();
    spill_begun_ = std::chrono::steady_clock::now();
    writer_.Schedule([result, work = spill_.get()] { result->set_value(work->Run()); });
  }
  return status_;
}

}  // namespace gradwire
