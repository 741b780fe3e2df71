#include "trainer/data/thousands.h"

#include <algorithm>
#include <map>
#include <set>

#include "absl/strings/match.h"
#include "absl/strings/strip.h"
#include "trainer/data/dialect.h"

namespace gradwire {

bool MayGroupThousands(absl::string_view number, char mark) {
  absl::ConsumePrefix(&number, "-");
  const size_t at = number.find(mark);
  return at >= 1 && at <= 3 && number.size() == at + 4 && number[0] != '0';
}

absl::Status CheckPointsAreDecimal(const LineFormat& format, const LineSurvey& survey) {
  const auto has_point = [](const SampledRow& row) { return absl::StrContains(row.text, '.'); };
  if (std::ranges::none_of(survey.sample, has_point)) return absl::OkStatus();
  // The first doubtful number of each column, and the columns that have whole numbers.
  std::map<size_t, std::pair<const SampledRow*, absl::string_view>> doubtful;
  std::set<size_t> whole;
  Fields fields;
  for (const SampledRow& row : survey.sample) {
    const Dialect* dialect = format.DialectOf(row.file);
    if (dialect == nullptr || dialect->delimiter == ',') return absl::OkStatus();
    dialect->Split(row.text, fields);
    for (size_t i = 0; i < fields.size(); ++i) {
      if (!dialect->Number(fields[i])) continue;
      if (!absl::StrContains(fields[i], '.')) {
        whole.insert(i);
      } else if (MayGroupThousands(fields[i], '.')) {
        doubtful.try_emplace(i, &row, fields[i]);
      } else {
        return absl::OkStatus();
      }
    }
  }
  for (const auto& [column, first] : doubtful) {
    if (!whole.contains(column)) continue;
    const auto& [row, number] = first;
    return Invalid(format.files.paths()[row->file], ":", row->number, ": the point in '", number,
                   "' may mark decimals or thousands; say --decimal=. or write numbers like 1234");
  }
  return absl::OkStatus();
}

}  // namespace gradwire
