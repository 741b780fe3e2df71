#include "common/plan/settings.h"

#include <map>

namespace gradwire {

v1::Setting MakeSetting(const std::string& name, const absl::AlphaNum& value) {
  v1::Setting setting;
  setting.set_name(name);
  setting.set_value(std::string(value.Piece()));
  return setting;
}

std::vector<std::string> Differences(const Settings& a, absl::string_view where_a,
                                     const Settings& b, absl::string_view where_b) {
  std::map<std::string, std::pair<std::string, std::string>> settings;
  for (const v1::Setting& setting : a) settings[setting.name()].first = setting.value();
  for (const v1::Setting& setting : b) settings[setting.name()].second = setting.value();
  const auto show = [](const std::string& value) {
    return value.empty() ? "unset" : Printable(value);
  };
  std::vector<std::string> differences;
  for (const auto& [name, values] : settings) {
    if (values.first == values.second) continue;
    differences.push_back(absl::StrCat(Printable(name), " is ", show(values.first), " ", where_a,
                                       " but ", show(values.second), " ", where_b));
    if (differences.size() == 8) break;
  }
  return differences;
}

}  // namespace gradwire
