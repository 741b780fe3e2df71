#include "pserver/storage/change_log.h"

#include <optional>

#include "pserver/storage/sort.h"

namespace gradwire {

void ChangeLog::Add(absl::Span<const uint64_t> ids, CountIds count) {
  constexpr size_t kLeastRoom = 16;
  while (!ids.empty()) {
    const uint32_t stripe = stripes_.Of(BucketOf(ids[0]));
    const Range buckets = stripes_.BucketsIn(stripe);
    const auto is_own = [buckets](uint64_t id) { return buckets.contains(BucketOf(id)); };
    const auto own = ids.first(std::ranges::find_if_not(ids, is_own) - ids.begin());
    ids.remove_prefix(own.size());
    Log& log = logs_[stripe];
    if (log.replaced) continue;
    const bool is_full = log.ids.size() + own.size() > log.ids.capacity();
    if (is_full) log.ids.reserve(log.ids.size() + own.size());
    log.ids.insert(log.ids.end(), own.begin(), own.end());
    if (!is_full) continue;
    const size_t all = count(buckets), distinct = Ids(stripe).size();
    if (distinct > all / 2) {
      Replace(buckets.begin);
    } else {
      // The more room there is, the less often the same ids are sorted again.
      log.ids.reserve(std::min(std::max(6 * distinct, all / 16), all / 4 * 3) + kLeastRoom);
    }
  }
}

absl::Span<const uint64_t> ChangeLog::Ids(uint32_t stripe) {
  RawVector<uint64_t>& ids = logs_[stripe].ids;
  if (logs_[stripe].sorted == ids.size()) return ids;
  Sort(absl::MakeSpan(ids));
  // std::unique would branch on what the processor cannot foresee.
  size_t distinct = 1;
  for (size_t i = 1; i < ids.size(); ++i) {
    const bool is_new = ids[i] != ids[i - 1];
    ids[distinct] = ids[i];
    distinct += is_new;
  }
  ids.resize(logs_[stripe].sorted = distinct);
  return ids;
}

size_t ChangeLog::EstimateCount(CountIds count) {
  // Hashes spread the ids evenly, so one stripe tells what share has changed in the others.
  std::optional<double> share;
  double changed = 0;
  for (uint32_t stripe = 0; stripe < logs_.size(); ++stripe) {
    const double all = count(stripes_.BucketsIn(stripe));
    if (logs_[stripe].replaced || all == 0) {
      changed += all;
      continue;
    }
    if (!share) share = std::min(1.0, Ids(stripe).size() / all);
    changed += *share * all;
  }
  return changed;
}

}  // namespace gradwire
