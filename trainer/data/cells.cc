#include "trainer/data/cells.h"

#include <utf8proc.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <numeric>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/strip.h"
#include "absl/time/time.h"
#include "common/base/fingerprint.h"
#include "trainer/data/dialect.h"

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

// In Unicode's form NFC, and with plain spaces for those that do not break.
std::string Composed(absl::string_view text) {
  const std::string spaced = absl::StrReplaceAll(text, {{"\xc2\xa0", " "}});
  const std::unique_ptr<void, void (*)(void*)> composed(
      utf8proc_NFC(reinterpret_cast<const utf8proc_uint8_t*>(spaced.c_str())), free);
  return std::string(
      absl::StripAsciiWhitespace(composed ? static_cast<char*>(composed.get()) : spaced));
}

// A time of ISO 8601 in UTC, with no zone and no zeros after its seconds. Midnight is its date.
std::optional<std::string> PlainTime(absl::string_view text) {
  constexpr size_t kDate = sizeof "2024-01-02" - 1, kSeconds = sizeof "2024-01-02 10:30:00" - 1;
  if (text.size() < kSeconds || text[kDate - 3] != '-' || text[kSeconds - 3] != ':') return {};
  if (text.size() == kSeconds && text[kDate] == ' ' && !absl::EndsWith(text, "00:00:00")) return {};
  const std::string form = absl::StrCat("%Y-%m-%d", text[kDate] == 'T' ? "T" : " ", "%H:%M:%E*S");
  absl::Time time;
  if (!absl::ParseTime(form, text, &time, nullptr) &&
      !absl::ParseTime(form + "%Ez", text, &time, nullptr))
    return {};
  const std::string plain = absl::FormatTime("%Y-%m-%d %H:%M:%E*S", time, absl::UTCTimeZone());
  return std::string(absl::StripSuffix(plain, " 00:00:00"));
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
  uint8_t bits = 0;
  bool has_plus = false;
  for (const char each : cell) {
    bits |= each;
    has_plus |= each == '+';
  }
  if (!absl::ascii_isascii(bits)) return Fingerprint(Composed(cell));
  if (cell == "True" || cell == "TRUE") cell = "true";
  if (cell == "False" || cell == "FALSE") cell = "false";
  if (const std::optional<std::string> time = PlainTime(cell)) return Fingerprint(*time);
  // R writes 100000 as 1e+05. Without the plus it may be hexadecimal.
  const double number = has_plus && cell[0] != '+' ? ParseNumber(cell, decimal).value_or(NAN) : NAN;
  if (std::isfinite(number) && number == std::floor(number))
    return Fingerprint(absl::StrFormat("%.0f", number));
  return Fingerprint(WithoutZeroFraction(cell, decimal));
}

bool IsBracketed(absl::string_view cell) {
  return cell.size() > 1 && cell.front() == '[' && cell.back() == ']';
}

std::optional<double> NumberOfCell(absl::string_view cell, char decimal) {
  // Most numbers of most logs are small counts.
  if (!cell.empty() && cell.size() < 10 && std::ranges::all_of(cell, absl::ascii_isdigit))
    return std::accumulate(cell.begin(), cell.end(), 0,
                           [](int sum, char digit) { return 10 * sum + digit - '0'; });
  return ParseNumber(cell, decimal);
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
