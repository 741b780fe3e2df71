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

// In the order in which a list takes them.
constexpr absl::string_view kSeparators = "|^,; ";

// In lower case. "adPrice_2" has "ad" and "price".
std::vector<std::string> WordsOf(const std::string& name) {
  std::string spaced;
  for (size_t i = 0; i < name.size(); ++i) {
    if (i > 0 && absl::ascii_isupper(name[i]) && absl::ascii_islower(name[i - 1])) spaced += ' ';
    spaced += absl::ascii_isalpha(name[i]) ? absl::ascii_tolower(name[i]) : ' ';
  }
  return absl::StrSplit(spaced, ' ', absl::SkipEmpty());
}

// Ids with decimals are rare, so only the surest words count for those: not "ctr_by_type".
bool NamesIds(const std::vector<std::string>& words, bool has_fractions) {
  static const auto* const kSure = new std::set<std::string>{"id", "ids", "code", "version"};
  static const auto* const kLikely =
      new std::set<std::string>{"key", "hash", "zip", "type", "category", "group", "bucket"};
  return !words.empty() &&
         (kSure->contains(words.back()) || (!has_fractions && kLikely->contains(words.back())));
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
    return !text.empty() && absl::ascii_isdigit(text.back()) &&
           (NumberOfCell(text, '.') || NumberOfCell(text, ','));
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
  return !input.ids                 ? FieldKind::kNumber
         : input.separators.empty() ? FieldKind::kIds
                                    : FieldKind::kList;
}

void FieldGuess::Add(absl::string_view cell, char decimal) {
  constexpr size_t kLongestNumber = 64;
  if (HasNoNumber(cell)) return;
  ++filled_;
  bracketed_ += IsBracketed(cell);
  for (const char separator : kSeparators) {
    if (!IsBracketed(cell) && absl::StrContains(cell, separator)) ++separators_[separator];
  }
  const std::optional<double> number = NumberOfCell(cell, decimal);
  if (!number || !std::isfinite(*number)) {
    // The column is then one of numbers, and the cell gets an error that says how to write it.
    fractions_ += !number && cell.size() <= kLongestNumber && IsFormattedNumber(cell);
    return;
  }
  ++(*number == std::floor(*number) ? whole_numbers_ : fractions_);
  has_leading_zeros_ |= cell.size() > 1 && cell[0] == '0' && absl::ascii_isdigit(cell[1]);
  has_decimal_marks_ |= absl::StrContains(cell, decimal);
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
  const bool has_carets = separators_.contains('^') && 10 * separators_.at('^') > filled_;
  if (separators_.contains(kListSeparator) || has_carets || (filled_ > 0 && bracketed_ == filled_))
    return FieldKind::kList;
  const std::vector<std::string> words = WordsOf(name_);
  if (NamesIds(words, fractions_ > 0) || 2 * (whole_numbers_ + fractions_) <= filled_)
    return FieldKind::kIds;
  // A column that is always 0.0 today will have other values tomorrow.
  if (fractions_ > 0 || (has_decimal_marks_ && squares_ == 0 && mean_ == 0))
    return FieldKind::kNumber;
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
  if (kind != FieldKind::kList) return input;
  // Bars always divide a list, since that is how Parquet's and Python's come.
  input.separators = {kListSeparator};
  const auto* found =
      std::ranges::find_if(kSeparators, [this](char each) { return separators_.contains(each); });
  if (found != kSeparators.end() && *found != kListSeparator && bracketed_ == 0)
    input.separators += *found;
  return input;
}

}  // namespace gradwire
