#include "collective/deadlock.h"

#include <set>

#include "absl/strings/str_join.h"
#include "collective/agreement.h"
#include "common/base/report.h"

namespace gradwire::collective {

std::vector<int> FindDeadlock(const std::vector<wire::Presence>& presences, int rank) {
  std::set<int> reached;
  for (std::vector<int> to_visit = {rank}; !to_visit.empty();) {
    const wire::Presence& presence = presences[to_visit.back()];
    to_visit.pop_back();
    for (const wire::Presence::Wait& wait : presence.waits()) {
      for (const uint32_t other : wait.missing()) {
        if (other < presences.size() && reached.insert(other).second) to_visit.push_back(other);
      }
    }
  }
  if (!reached.contains(rank)) return {};
  return {reached.begin(), reached.end()};
}

std::string DescribeWaits(const std::vector<wire::Presence>& presences,
                          const std::vector<int>& ranks) {
  std::vector<std::string> texts;
  for (const int rank : ranks) {
    const auto describe = [](std::string* out, const wire::Presence::Wait& wait) {
      absl::StrAppend(out, wait.call(), wait.missing().empty() ? "" : ", without rank ",
                      absl::StrJoin(wait.missing(), ", "));
    };
    const auto& waits = presences[rank].waits();
    texts.push_back(waits.empty() ? "busy" : Printable(absl::StrJoin(waits, " and ", describe)));
  }
  return ListByRank(ranks, texts);
}

}  // namespace gradwire::collective
