#include "trainer/data/thousands.h"

#include <algorithm>
#include <map>
#include <set>

#include "absl/strings/match.h"
#include "absl/strings/strip.h"

namespace gradwire {

bool MayGroupThousands(absl::string_view number, char mark) {
  absl::ConsumePrefix(&number, "-");
  const size_t at = number.find(mark);
  return at >= 1 && at <= 3 && number.size() == at + 4 && number[0] != '0';
}

absl::Status CheckPointsAreDecimal(const LineFormat& format, const LineSurvey& survey,
                                   absl::FunctionRef<const Dialect&(size_t file)> dialect_of) {
  const auto has_point = [](const SampledRow& row) { return absl::StrContains(row.text, '.'); };
  if (std::ranges::none_of(survey.sample, has_point)) return absl::OkStatus();
  // The first doubtful number of each column, and the columns that have whole numbers.
  std::map<size_t, std::pair<const SampledRow*, absl::string_view>> doubtful;
  std::set<size_t> whole;
  Fields fields;
  for (const SampledRow& row : survey.sample) {
    const Dialect& dialect = dialect_of(row.file);
    if (dialect.delimiter == ',') return absl::OkStatus();
    dialect.Split(row.text, fields);
    for (size_t i = 0; i < fields.size(); ++i) {
      if (!dialect.Number(fields[i])) continue;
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
                   "' may mark decimals or thousands; write numbers like 1234 or 1.2340");
  }
  return absl::OkStatus();
}

}  // namespace gradwire
