#include "trainer/data/dialect.h"

#include <fast_float/fast_float.h>

#include <algorithm>
#include <map>
#include <set>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/strip.h"
#include "common/base/report.h"
#include "trainer/data/text_reader.h"

namespace gradwire {
namespace {

struct Line {
  int64_t number = 0;
  std::string text;
};
using Lines = std::vector<Line>;

absl::StatusOr<Lines> FirstLines(const std::string& path) {
  constexpr size_t kLines = 64, kBytes = 16 << 20;
  GW_ASSIGN_OR_RETURN(TextReader reader, TextReader::Open(path, TextReader::kLines));
  Lines lines;
  for (size_t bytes = 0; lines.size() < kLines && (bytes < kBytes || lines.size() < 3);) {
    GW_ASSIGN_OR_RETURN(const absl::string_view text, reader.Next());
    if (text.empty()) break;
    bytes += text.size();
    if (!Dialect::IsBlank(text)) lines.push_back({reader.line(), std::string(text)});
  }
  if (lines.empty()) return Invalid(path, ": it is empty");
  return lines;
}

// A line's fields, as a dialect reads them.
struct Census {
  Census(const Dialect& dialect, const std::string& line) {
    dialect.Split(line, fields);
    std::optional<double> last;
    for (const absl::string_view field : fields) {
      const std::optional<double> number = dialect.Number(field);
      words += !number && !field.empty() && !MeansMissing(field);
      if (!number) continue;
      counting &= last ? *number == *last + 1 : *number == 0;
      last = number;
      ++numbers;
    }
  }

  static bool MeansMissing(absl::string_view field) {
    return field == "NA" || field == "N/A" || field == "?" || absl::EqualsIgnoreCase(field, "null");
  }

  // Names may be numbers too, if they count up from 0.
  bool IsText() const { return words > 0 && (numbers == 0 || (numbers > words && counting)); }

  Fields fields;
  size_t numbers = 0;
  size_t words = 0;
  bool counting = true;
};

// The first that cuts about as many lines into numbers as any does. A decimal comma also cuts.
char FindDelimiter(const Lines& lines) {
  constexpr absl::string_view kCandidates = "\t;|, ";
  std::vector<size_t> scores;
  for (const char delimiter : kCandidates) {
    scores.push_back(std::count_if(lines.begin(), lines.end(), [&](const Line& line) {
      const Census points({delimiter, '.'}, line.text), commas({delimiter, ','}, line.text);
      return points.fields.size() > 1 && points.numbers + commas.numbers > 0;
    }));
  }
  const size_t best = *std::max_element(scores.begin(), scores.end());
  const auto good =
      std::find_if(scores.begin(), scores.end(), [=](size_t s) { return 2 * s > best; });
  return best == 0 ? ',' : kCandidates[good - scores.begin()];
}

// "1,234" may be a thousand and more, but "0,234" and "1,23" may not.
bool MayGroupThousands(absl::string_view number) {
  absl::ConsumePrefix(&number, "-");
  const size_t comma = number.find(',');
  return comma >= 1 && comma <= 3 && number.size() == comma + 4 && number[0] != '0';
}

absl::StatusOr<char> FindDecimal(const std::string& path, const Lines& lines, char delimiter) {
  const Dialect commas{delimiter, ','}, points{delimiter, '.'};
  absl::StatusOr<char> decimal = '.';
  Fields fields;
  for (const Line& line : lines) {
    commas.Split(line.text, fields);
    for (const absl::string_view field : fields) {
      if (absl::StrContains(field, '.') && points.Number(field)) return '.';
      if (!absl::StrContains(field, ',') || !commas.Number(field)) continue;
      if (!MayGroupThousands(field)) return ',';
      if (!decimal.ok()) continue;
      decimal = Invalid(path, ":", line.number, ": the comma in '", Printable(field),
                        "' may mark decimals or thousands; write numbers like 1234.5");
    }
  }
  return decimal;
}

size_t UsualColumns(const Dialect& dialect, const Lines& lines) {
  std::map<size_t, size_t> counts;
  size_t usual = 0;
  for (const Line& line : lines) {
    const Census census(dialect, line.text);
    if (census.IsText()) continue;
    if (++counts[census.fields.size()] > counts[usual]) usual = census.fields.size();
  }
  return usual;
}

void SetNames(const Fields& fields, Dialect& dialect) {
  dialect.names = std::vector<std::string>(fields.begin(), fields.end());
  // As numpy.savetxt writes it.
  dialect.names[0] = std::string(absl::StripPrefix(dialect.names[0], "# "));
}

template <typename Names>
bool NamesALabel(const Names& names) {
  return std::any_of(names.begin(), names.end(), [](absl::string_view name) {
    return std::any_of(std::begin(kLabelNames), std::end(kLabelNames), [&](const char* usual) {
      return absl::EqualsIgnoreCase(absl::StripPrefix(name, "# "), usual);
    });
  });
}

// Takes a line of text before the rows as the header, or as a title. Returns false if it can only
// be a row, and a bad one. `near_miss` gets the error for a header that does not fit, should none
// follow.
bool TakeText(const Census& census, bool whole, Dialect& dialect, absl::Status& near_miss) {
  const Fields& fields = census.fields;
  const bool distinct = std::set(fields.begin(), fields.end()).size() == fields.size();
  // What looked like the header may have been a title.
  if (!dialect.names.empty() && (!whole || !distinct || NamesALabel(dialect.names))) return false;
  const bool off_by_one =
      fields.size() + 1 == dialect.columns || fields.size() == dialect.columns + 1;
  if (whole) {
    SetNames(fields, dialect);
  } else if (NamesALabel(fields) || (dialect.delimiter != ' ' && census.words > 2 && off_by_one)) {
    near_miss = Invalid("the header has ", Count(census.words + census.numbers, "name"),
                        ", but the rows have ", Count(dialect.columns, "field"));
  }
  return true;
}

// Whether the rows end in a column that is named but empty, as the labels of a test set may be.
bool HasEmptyLastColumn(const Census& header, const Lines& lines, Dialect dialect) {
  ++dialect.columns;
  const Census last(dialect, lines.back().text);
  return header.words == dialect.columns && last.fields.size() == dialect.columns &&
         NamesALabel(Fields{header.fields.back()});
}

// Titles and a header come before the first row.
absl::Status FindFirstRow(const std::string& path, const Lines& lines, std::optional<bool> header,
                          Dialect& dialect) {
  absl::Status near_miss;
  for (const Line& line : lines) {
    const std::string where = absl::StrCat(path, ":", line.number);
    Census census(dialect, line.text);
    Fields& fields = census.fields;
    if (dialect.delimiter == ' ' && fields[0] == "#" && fields.size() > 1)
      fields.erase(fields.begin());
    if (dialect.names.empty() && HasEmptyLastColumn(census, lines, dialect)) ++dialect.columns;
    const bool whole =
        fields.size() == dialect.columns && std::count(fields.begin() + 1, fields.end(), "") == 0;
    const bool sparse = census.words > 0 && 2 * (census.words + census.numbers) < dialect.columns;
    dialect.first_line = line.number;
    if (census.IsText() || sparse || (whole && NamesALabel(fields))) {
      absl::Status miss;
      if ((whole && header == false) || !TakeText(census, whole, dialect, miss))
        return absl::OkStatus();
      near_miss.Update(Annotate(miss, where));
      continue;
    }
    if (!dialect.names.empty()) return absl::OkStatus();
    // pandas names its columns by number if nobody else has.
    constexpr size_t kSurelyNames = 8;
    const bool numbered = whole && census.counting && census.numbers > 2 &&
                          census.numbers + fields[0].empty() == fields.size() &&
                          fields[fields[0].empty()] == "0";
    if (numbered && !header && census.numbers < kSurelyNames && !fields[0].empty()) {
      return Invalid(where,
                     ": this line may number the columns or be a row; say --header or --noheader");
    }
    if (!whole || !header.value_or(numbered)) return near_miss;
    SetNames(fields, dialect);
    ++dialect.first_line;
    break;
  }
  return absl::OkStatus();
}

}  // namespace

bool Dialect::IsBlank(absl::string_view line) {
  return line.find_first_not_of(" \t,;|\"\x1a") == line.npos;
}

void Dialect::Split(absl::string_view line, Fields& fields) const {
  fields.clear();
  const char *at = line.data(), *const end = at + line.size();
  while (true) {
    while (at < end && *at == ' ') ++at;
    const char* const begin = at;
    for (bool quoted = false; at < end && (quoted || *at != delimiter); ++at) quoted ^= *at == '"';
    absl::string_view field(begin, at - begin);
    if (!field.empty() && !absl::ascii_isdigit(field.back())) {
      field = absl::StripAsciiWhitespace(absl::StripSuffix(field, "\x1a"));
      if (field.size() > 1 && (field[0] == '"' || field[0] == '\'') && field.back() == field[0]) {
        field = absl::StripAsciiWhitespace(field.substr(1, field.size() - 2));
      }
    }
    fields.push_back(field);
    if (at++ == end) break;
  }
  while (fields.size() > std::max<size_t>(columns, 1) && fields.back().empty()) fields.pop_back();
}

std::optional<double> Dialect::Number(absl::string_view field) const {
  if (field.size() > 1 && field[0] == '+' && field[1] != '-') field.remove_prefix(1);
  double value = 0;
  const char* const end = field.data() + field.size();
  const auto [stop, error] = fast_float::from_chars_advanced(
      field.data(), end, value,
      fast_float::parse_options(fast_float::chars_format::general, decimal));
  if (error != std::errc::invalid_argument && stop == end) return value;
  if (absl::EqualsIgnoreCase(field, "true")) return 1;
  if (absl::EqualsIgnoreCase(field, "false")) return 0;
  return {};
}

absl::StatusOr<Dialect> Dialect::Sniff(const std::string& path, std::optional<bool> header) {
  GW_ASSIGN_OR_RETURN(const Lines lines, FirstLines(path));
  Dialect dialect{FindDelimiter(lines)};
  GW_ASSIGN_OR_RETURN(dialect.decimal, FindDecimal(path, lines, dialect.delimiter));
  dialect.columns = UsualColumns(dialect, lines);
  if (dialect.columns == 0) {
    return Invalid(path, ":", lines.back().number,
                   ": there is no row of numbers up to this line, '", Printable(lines.back().text),
                   "'");
  }
  GW_RETURN_IF_ERROR(FindFirstRow(path, lines, header, dialect));
  return dialect;
}

}  // namespace gradwire
