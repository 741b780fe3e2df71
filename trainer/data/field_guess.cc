#include "trainer/data/field_guess.h"

#include <algorithm>
#include <cmath>
#include <set>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "trainer/data/record_format.h"

namespace gradwire {
namespace {

// In lower case. "adPrice_2" has "ad" and "price".
std::vector<std::string> WordsOf(const std::string& name) {
  std::string spaced;
  for (size_t i = 0; i < name.size(); ++i) {
    if (i > 0 && absl::ascii_isupper(name[i]) && absl::ascii_islower(name[i - 1])) spaced += ' ';
    spaced += absl::ascii_isalpha(name[i]) ? absl::ascii_tolower(name[i]) : ' ';
  }
  return absl::StrSplit(spaced, ' ', absl::SkipEmpty());
}

bool NamesIds(const std::vector<std::string>& words) {
  static const auto* const kLastWords = new std::set<std::string>{
      "id", "ids", "code", "key", "hash", "zip", "version", "type", "category", "group", "bucket"};
  return !words.empty() && kLastWords->contains(words.back());
}

bool NamesQuantity(const std::vector<std::string>& words) {
  static const auto* const kWords = new std::set<std::string>{
      "age",    "amount",      "avg",    "balance", "bid",      "budget",    "bytes",    "cents",
      "clicks", "cnt",         "cost",   "count",   "days",     "dense",     "distance", "duration",
      "hours",  "impressions", "income", "length",  "max",      "mean",      "min",      "minutes",
      "ms",     "n",           "num",    "price",   "quantity", "rate",      "revenue",  "salary",
      "score",  "seconds",     "spend",  "sum",     "time",     "timestamp", "total",    "ts",
      "value",  "views",       "visits"};
  return std::ranges::any_of(words, [](const std::string& word) { return kWords->contains(word); });
}

// Whether it is a number as a spreadsheet shows it, such as "$1,200.50" or "12%".
bool IsFormattedNumber(absl::string_view cell) {
  const std::string bare = absl::StrReplaceAll(
      cell, {{"$", ""}, {"€", ""}, {"£", ""}, {"%", ""}, {" ", ""}, {"\xc2\xa0", ""}});
  const auto is_number = [](absl::string_view text) {
    return !text.empty() && absl::ascii_isdigit(text.back()) && NumberOfCell(text, '.');
  };
  if (bare.size() < cell.size() && cell.find(' ') == cell.npos && is_number(bare)) return true;
  // Beside a decimal mark, or every three digits from the end, the other mark divides thousands.
  const size_t last = bare.find_last_of(".,");
  if (last == bare.npos) return false;
  if (bare[last] == ',' && last + 4 == bare.size() && bare.find(',') <= 3)
    return is_number(absl::StrReplaceAll(bare, {{",", ""}}));
  return is_number(absl::StrReplaceAll(bare, {{bare[last] == '.' ? "," : ".", ""}}));
}

}  // namespace

FieldKind KindOf(const SampleSpec::Input& input) {
  return !input.ids ? FieldKind::kNumber : input.split ? FieldKind::kList : FieldKind::kIds;
}

void FieldGuess::Add(absl::string_view cell, char decimal) {
  constexpr size_t kLongestNumber = 64;
  if (HasNoNumber(cell)) return;
  ++filled_;
  lists_ += absl::StrContains(cell, kListSeparator);
  const std::optional<double> number = NumberOfCell(cell, decimal);
  if (!number || !std::isfinite(*number)) {
    // The column is then one of numbers, and the cell gets an error that says how to write it.
    fractions_ += !number && cell.size() <= kLongestNumber && IsFormattedNumber(cell);
    return;
  }
  ++(*number == std::floor(*number) ? whole_numbers_ : fractions_);
  has_leading_zeros_ |= cell.size() > 1 && cell[0] == '0' && absl::ascii_isdigit(cell[1]);
  lowest_ = std::min(lowest_, *number);
  const double value = SignedLog(*number), distance = value - mean_;
  mean_ += distance / ++count_;
  squares_ += distance * (value - mean_);
}

// Whole numbers are ids unless there is a sign that they are not. A quantity that is taken for ids
// is still learned, value by value, while ids that are taken for a quantity are lost.
FieldKind FieldGuess::Kind() const {
  // -1 often stands for an unknown id, and hashes reach far below this.
  constexpr double kLowestQuantity = -1e6;
  if (lists_ > 0) return FieldKind::kList;
  const std::vector<std::string> words = WordsOf(name_);
  if (NamesIds(words) || 2 * (whole_numbers_ + fractions_) <= filled_) return FieldKind::kIds;
  if (fractions_ > 0) return FieldKind::kNumber;
  if (whole_numbers_ < filled_ || has_leading_zeros_) return FieldKind::kIds;
  const bool has_negatives = lowest_ < -1 && lowest_ > kLowestQuantity;
  return has_negatives || NamesQuantity(words) ? FieldKind::kNumber : FieldKind::kIds;
}

SampleSpec::Input FieldGuess::InputOf(FieldKind kind) const {
  if (kind == FieldKind::kNumber) {
    return {.name = name_,
            .shape = {1},
            .transform = v1::Input::STANDARD_LOG,
            .mean = mean_,
            .deviation = squares_ > 0 ? std::sqrt(squares_ / count_) : 1};
  }
  SampleSpec::Input input = ListInput(name_);
  input.split = kind == FieldKind::kList;
  return input;
}

}  // namespace gradwire
