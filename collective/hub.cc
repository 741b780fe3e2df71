#include "collective/hub.h"

#include <map>

#include "collective/eager.h"
#include "common/tensor/shape.h"

namespace gradwire::collective {

wire::Summary Summarize(const Announcements& announces) {
  wire::Summary summary;
  std::map<std::string, uint32_t> numbers;
  for (const std::shared_ptr<const Announce>& announce : announces) {
    uint32_t number = 0;
    if (announce) {
      const auto [entry, is_new] =
          numbers.emplace(announce->SerializeAsString(), numbers.size() + 1);
      if (is_new) *summary.add_distinct() = *announce;
      number = entry->second;
    }
    summary.add_members(number);
  }
  return summary;
}

absl::StatusOr<Announcements> ReadSummary(const wire::Summary& summary, size_t members) {
  Announcements distinct = {nullptr}, announces;
  for (const Announce& announce : summary.distinct())
    distinct.push_back(std::make_shared<const Announce>(announce));
  announces.reserve(members);
  for (const uint32_t number : summary.members()) {
    if (number < distinct.size()) announces.push_back(distinct[number]);
  }
  if (announces.size() != members) return Invalid("its summary does not fit the group");
  return announces;
}

absl::StatusOr<std::vector<Payload>> ResultsAtHub(const Agreement& agreement,
                                                  const std::vector<int>& ranks,
                                                  const std::vector<Payload>& inputs) {
  for (int i = 0; i < agreement.size(); ++i) {
    if (inputs[i].size() != InputBytes(*agreement.announces[i], ranks[i]))
      return WrongSize(ranks[i]);
  }
  const bool all_get_the_same = agreement.kind == Announce::ALL_REDUCE ||
                                agreement.kind == Announce::ALL_GATHER ||
                                agreement.kind == Announce::BROADCAST;
  std::vector<Payload> results(agreement.size());
  for (int to = 0; to < agreement.size(); ++to) {
    if (to > 0 && all_get_the_same) {
      results[to] = results[0];
    } else if (const std::optional<Shape> shape = agreement.OutputShape(to)) {
      std::vector<Payload> parts(inputs.size());
      for (int from = 0; from < agreement.size(); ++from)
        parts[from] = Slice(inputs[from], PartFor(*agreement.announces[from], ranks, from, to));
      const size_t bytes = ElementCount(*shape) * SizeOf(agreement.type);
      const std::shared_ptr<char[]> memory(new char[bytes]);
      const Scattered output(memory.get(), bytes);
      JoinParts(agreement, parts, output);
      results[to] = output.Lend(memory);
    }
  }
  return results;
}

}  // namespace gradwire::collective
