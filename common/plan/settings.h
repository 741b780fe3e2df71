#pragma once

#include <optional>
#include <string>
#include <vector>

#include "common/base/report.h"
#include "proto/checkpoint.pb.h"

namespace gradwire {

using Settings = google::protobuf::RepeatedPtrField<v1::Setting>;

v1::Setting MakeSetting(const std::string& name, const absl::AlphaNum& value);

// A few at most, each as "--lr is 0.1 WHERE_A but 0.2 WHERE_B".
std::vector<std::string> Differences(const Settings& a, absl::string_view where_a,
                                     const Settings& b, absl::string_view where_b);

// The first of two lists of specs, as "OWNER_A has the NOUN {...} where OWNER_B has ...".
template <typename Specs>
std::optional<std::string> FirstDifference(absl::string_view noun, const Specs& a,
                                           absl::string_view owner_a, const Specs& b,
                                           absl::string_view owner_b) {
  for (int i = 0; i < std::max(a.size(), b.size()); ++i) {
    const auto show = [&](const Specs& specs) {
      return i < specs.size() ? absl::StrCat("the ", noun, " {", specs[i].ShortDebugString(), "}")
                              : absl::StrCat("no further ", noun);
    };
    if (show(a) == show(b)) continue;
    return absl::StrCat(owner_a, " has ", Printable(show(a)), " where ", owner_b, " has ",
                        Printable(show(b)));
  }
  return std::nullopt;
}

}  // namespace gradwire
