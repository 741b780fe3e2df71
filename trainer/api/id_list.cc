#include "trainer/api/id_list.h"

#include "common/rows/id_set.h"

namespace gradwire {

absl::Span<const uint64_t> IdList::Distinct() {
  IndexOnce();
  return distinct_;
}

absl::Span<const uint32_t> IdList::Positions() {
  IndexOnce();
  return positions_;
}

void IdList::IndexOnce() {
  if (positions_.size() == all_.size()) return;
  // The lists of a batch share one set, which so stays in the cache. A very long list, such as a
  // table's initial ids, gets a set of its own, so that its memory is freed.
  constexpr size_t kMostSharing = 1 << 20;
  thread_local IdSet shared;
  IdSet own;
  IdSet& set = all_.size() <= kMostSharing ? shared : own;
  set.Index(all_, positions_);
  distinct_.assign(set.ids().begin(), set.ids().end());
}

}  // namespace gradwire
