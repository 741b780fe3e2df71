#include "trainer/data/cells.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <numeric>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/strip.h"
#include "common/base/fingerprint.h"
#include "trainer/data/dialect.h"
#include "trainer/data/thousands.h"

namespace gradwire {
namespace {

// "17" for "17.00". Any other text stays as it is.
absl::string_view WithoutZeroFraction(absl::string_view text, char decimal) {
  if (text.empty() || text.back() != '0') return text;
  const size_t mark = text.find_last_not_of('0');
  if (mark == text.npos || (text[mark] != '.' && text[mark] != decimal)) return text;
  const absl::string_view digits = absl::StripPrefix(text.substr(0, mark), "-");
  const bool whole = !digits.empty() && std::ranges::all_of(digits, absl::ascii_isdigit);
  return whole ? text.substr(0, mark) : text;
}

}  // namespace

bool HasNoId(absl::string_view cell) {
  constexpr std::array<absl::string_view, 8> kMarks = {"\\N", "NULL", "null", "NaN",
                                                       "nan", "<NA>", "N/A",  "#N/A"};
  return cell.size() < 5 && (cell.empty() || std::ranges::count(kMarks, cell) > 0);
}

bool HasNoNumber(absl::string_view cell) {
  if (!cell.empty() && absl::ascii_isdigit(cell.back())) return false;
  return HasNoId(cell) || MeansMissing(cell) || absl::EqualsIgnoreCase(cell, "nan");
}

uint64_t HashId(absl::string_view cell, char decimal) {
  cell = absl::StripAsciiWhitespace(cell);
  if (cell == "True" || cell == "TRUE") cell = "true";
  if (cell == "False" || cell == "FALSE") cell = "false";
  return Fingerprint(WithoutZeroFraction(cell, decimal));
}

std::optional<double> NumberOfCell(absl::string_view cell, char decimal) {
  // Most numbers of most logs are small counts.
  if (!cell.empty() && cell.size() < 10 && std::ranges::all_of(cell, absl::ascii_isdigit))
    return std::accumulate(cell.begin(), cell.end(), 0,
                           [](int sum, char digit) { return 10 * sum + digit - '0'; });
  if (const std::optional<double> number = ParseNumber(cell, decimal)) return number;
  return MayGroupThousands(cell, ',') ? std::nullopt : ParseNumber(cell, ',');
}

std::optional<double> LabelOfCell(absl::string_view cell, char decimal) {
  if (const std::optional<double> number = NumberOfCell(cell, decimal)) return number;
  if (absl::EqualsIgnoreCase(cell, "yes")) return 1;
  if (absl::EqualsIgnoreCase(cell, "no")) return 0;
  return std::nullopt;
}

double SignedLog(double number) {
  static const auto kOfCounts = [] {
    std::array<double, 1024> logs{};
    for (size_t i = 0; i < logs.size(); ++i) logs[i] = std::log1p(i);
    return logs;
  }();
  const double size = std::abs(number);
  const bool listed = size < kOfCounts.size() && size == static_cast<int>(size);
  return std::copysign(listed ? kOfCounts[static_cast<int>(size)] : std::log1p(size), number);
}

float Transformed(const SampleSpec::Input& input, double number) {
  // One wild number must not outweigh a row's other fields.
  constexpr double kMaxDeviations = 8;
  if (input.transform == v1::Input::NONE) return number;
  if (input.transform == v1::Input::SIGNED_LOG) return SignedLog(static_cast<float>(number));
  return std::clamp((SignedLog(number) - input.mean) / input.deviation, -kMaxDeviations,
                    kMaxDeviations);
}

}  // namespace gradwire
