#include "trainer/data/dialect.h"

#include <fast_float/fast_float.h>

#include <algorithm>
#include <map>
#include <set>
#include <tuple>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/strip.h"
#include "common/base/report.h"
#include "trainer/data/column_roles.h"
#include "trainer/data/text_reader.h"
#include "trainer/data/thousands.h"

namespace gradwire {
namespace {

constexpr absl::string_view kDelimiters = "\t;|, ";

using Lines = std::vector<KeptLine>;

// A line's fields, as a dialect reads them.
struct Census {
  Census(const Dialect& dialect, const std::string& line) {
    dialect.Split(line, fields);
    // As numpy.savetxt writes a header.
    if (dialect.delimiter == ' ' && fields[0] == "#" && fields.size() > 1)
      fields.erase(fields.begin());
    std::optional<double> last;
    for (const absl::string_view field : fields) {
      const std::optional<double> number = dialect.Number(field);
      const bool absent = !number && MeansMissing(field);
      is_word.push_back(!number && !absent && !field.empty());
      words += is_word.back();
      missing += absent;
      if (!number) continue;
      counting &= last ? *number == *last + 1 : field == "0";
      last = number;
      ++numbers;
    }
  }

  // A name such as NA may look like a missing value.
  bool IsText() const { return words > missing && numbers == 0; }

  Fields fields;
  std::vector<bool> is_word;
  size_t numbers = 0;
  size_t words = 0;
  size_t missing = 0;
  // Its numbers count up from 0.
  bool counting = true;
};

// How well a delimiter cuts the lines.
struct Fit {
  Fit(const Lines& lines, char delimiter) {
    std::map<size_t, size_t> widths;
    size_t fields = 0, words = 0;
    for (const KeptLine& line : lines) {
      const Census points({delimiter, '.'}, line.text), commas({delimiter, ','}, line.text);
      if (points.fields.size() < 2) continue;
      // Split would drop the empty fields at a row's end.
      Fields all;
      Dialect{delimiter, '.', SIZE_MAX}.Split(line.text, all);
      even_lines = std::max(even_lines, ++widths[all.size()]);
      if (points.numbers + commas.numbers == 0) continue;
      ++numeric_lines;
      clean_lines += std::min(points.words, commas.words) == 0;
      fields += points.fields.size();
      words += std::min(points.words, commas.words);
    }
    word_share = 1.0 * words / std::max<size_t>(fields, 1);
  }

  // The lines that it cuts into some numbers, into nothing else, and into the commonest width.
  size_t numeric_lines = 0;
  size_t clean_lines = 0;
  size_t even_lines = 0;
  double word_share = 0;
};

// Among the delimiters that cut about as many lines into numbers as any does, this takes the first
// that leaves no text. If all do, as when a column of text holds delimiters, it takes the one that
// cuts most evenly.
char FindDelimiter(const Lines& lines) {
  std::vector<Fit> fits;
  for (const char delimiter : kDelimiters) fits.emplace_back(lines, delimiter);
  const size_t most = std::ranges::max(fits, {}, &Fit::numeric_lines).numeric_lines;
  char best = ',';
  std::tuple<size_t, double, bool> best_score;
  for (size_t i = 0; i < fits.size(); ++i) {
    if (2 * fits[i].numeric_lines <= most) continue;
    if (2 * fits[i].clean_lines > fits[i].numeric_lines) return kDelimiters[i];
    const std::tuple score(fits[i].even_lines, -fits[i].word_share, kDelimiters[i] == ',');
    if (score > best_score) std::tie(best, best_score) = std::pair(kDelimiters[i], score);
  }
  return best;
}

absl::StatusOr<char> FindDecimal(const std::string& path, const Lines& lines, char delimiter) {
  const Dialect commas{delimiter, ','}, points{delimiter, '.'};
  absl::StatusOr<char> decimal = '.';
  Fields fields;
  for (const KeptLine& line : lines) {
    commas.Split(line.text, fields);
    for (const absl::string_view field : fields) {
      if (absl::StrContains(field, '.') && points.Number(field)) return '.';
      if (!absl::StrContains(field, ',') || !commas.Number(field)) continue;
      if (!MayGroupThousands(field, ',')) return ',';
      if (!decimal.ok()) continue;
      decimal =
          Invalid(path, ":", line.number, ": the comma in '", Printable(field),
                  "' may mark decimals or thousands; say --decimal=, or write numbers like 1234.5");
    }
  }
  return decimal;
}

struct Widths {
  // The commonest number of fields in a row, with the empty ones at its end.
  size_t written = 0;
  // The most of those that any such row fills.
  size_t filled = 0;
};

Widths UsualWidths(Dialect dialect, const Lines& lines) {
  std::map<size_t, std::pair<size_t, size_t>> seen;
  size_t usual = 0;
  for (const KeptLine& line : lines) {
    dialect.columns = 0;
    const Census filled(dialect, line.text);
    if (filled.IsText()) continue;
    dialect.columns = SIZE_MAX;
    const size_t written = Census(dialect, line.text).fields.size();
    auto& [count, widest] = seen[written];
    widest = std::max(widest, filled.fields.size());
    if (++count >= seen[usual].first) usual = written;
  }
  return {usual, seen[usual].second};
}

Names NamesIn(const Fields& fields) {
  Names names(fields.begin(), fields.end());
  // As numpy.savetxt writes it.
  names[0] = std::string(absl::StripPrefix(names[0], "# "));
  return names;
}

// Tells the titles and the header at the top of a file from its first row. A line that may be a
// row is never passed over.
class Preamble {
 public:
  Preamble(const DataOptions& options, const Names& known, const Lines& lines, size_t written,
           Dialect& dialect)
      : header_flag_(options.header),
        known_(known.begin(), known.end()),
        written_(written),
        dialect_(dialect),
        late_row_(dialect, lines.back().text) {}

  // Returns whether the line comes before the rows.
  absl::StatusOr<bool> Take(const KeptLine& line) {
    dialect_.first_line = line.number;
    Census census(dialect_, line.text);
    // The last columns may be named, and yet empty in all the first rows.
    if (const size_t width = census.fields.size(); dialect_.names.empty() && census.IsText() &&
                                                   dialect_.delimiter != ' ' && width <= written_) {
      dialect_.columns = std::max(dialect_.columns, width);
    }
    const Fields& fields = census.fields;
    const bool whole =
        fields.size() == dialect_.columns && std::count(fields.begin() + 1, fields.end(), "") == 0;
    if (!whole) return dialect_.names.empty() && TakeTitle(line, census);
    GW_ASSIGN_OR_RETURN(const bool header, IsHeader(census));
    if (!header) return false;
    dialect_.names = NamesIn(fields);
    dialect_.header_text = line.text;
    ++dialect_.first_line;
    return true;
  }

  // Call it after the last line that was taken. An error begins with its line's number.
  absl::Status Finish() {
    if (!dialect_.names.empty()) return absl::OkStatus();
    dialect_.first_line = possible_row_.value_or(dialect_.first_line);
    return unfit_header_;
  }

 private:
  bool LateRowHasText(size_t column) const {
    return column < late_row_.is_word.size() && late_row_.is_word[column];
  }

  // Whether the line has the known names, or a label's. A column of text may hold such a name too.
  bool HasSureNames(const Census& census) const {
    const Names names = NamesIn(census.fields);
    const auto is_known = [&](const std::string& name) { return known_.contains(name); };
    for (size_t i = 0; i < names.size(); ++i) {
      if (census.numbers == 0 && is_known(names[i])) return true;
      if (IsLabelName(names[i]) && (census.numbers == 0 || !LateRowHasText(i))) return true;
    }
    // A row of small numbers may be any mix of pandas' names for its columns.
    return (!known_.contains("0") || (census.counting && names.size() == known_.size())) &&
           std::ranges::all_of(names, is_known);
  }

  // For a line that has as many fields as the rows.
  absl::StatusOr<bool> IsHeader(const Census& census) {
    const Fields& fields = census.fields;
    const size_t distinct = std::set(fields.begin(), fields.end()).size();
    if (header_flag_ == false || sure_) return false;
    sure_ = HasSureNames(census);
    if (sure_) return true;
    if (!dialect_.names.empty()) {
      if (!census.IsText() || distinct < fields.size()) return false;
      if (dialect_.header_text.starts_with('#')) return true;
      return Invalid("both this line and one above it may be the header; remove the other one");
    }
    if (census.IsText()) return distinct > 1 || fields.size() == 1;
    if (header_flag_) return sure_ = true;
    // pandas names its columns by number if nobody else has.
    constexpr size_t kSurelyNames = 8;
    if (!census.counting || census.numbers < 3 || census.numbers <= census.words ||
        census.missing > 0) {
      return false;
    }
    sure_ = census.numbers >= kSurelyNames || fields[0].empty();
    for (size_t i = 0; i < fields.size(); ++i) sure_ |= census.is_word[i] && !LateRowHasText(i);
    if (sure_) return true;
    return Invalid("this line may number the columns or be a row; say --header or --noheader");
  }

  bool TakeTitle(const KeptLine& line, const Census& census) {
    const size_t columns = dialect_.columns, filled = census.words + census.numbers;
    const Names names = NamesIn(census.fields);
    const bool names_label = census.numbers == 0 && std::ranges::any_of(names, IsLabelName);
    if (census.words == 0 || (census.numbers > 0 && 2 * census.numbers >= columns)) return false;
    if (names_label || (census.IsText() && dialect_.delimiter != ' ' && filled > 1 &&
                        2 * filled > columns && filled <= columns + 1)) {
      unfit_header_.Update(Invalid(line.number, ": the header has ", Count(filled, "name"),
                                   ", but the rows have ", Count(columns, "field")));
    }
    bool text_fits = true;
    for (size_t i = 0; i < names.size(); ++i) text_fits &= !census.is_word[i] || LateRowHasText(i);
    const bool has_values = census.numbers + census.missing > 0;
    if (names.size() == columns ? has_values || text_fits : has_values && !census.is_word[0])
      possible_row_ = possible_row_.value_or(line.number);
    return true;
  }

  const std::optional<bool> header_flag_;
  const std::set<std::string> known_;
  const size_t written_;
  Dialect& dialect_;
  const Census late_row_;
  // The header that has been found cannot be a title.
  bool sure_ = false;
  // These two count unless a header follows.
  std::optional<int64_t> possible_row_;
  absl::Status unfit_header_;
};

}  // namespace

absl::StatusOr<Lines> FirstLines(const std::string& path) {
  constexpr size_t kLines = 64, kBytes = 16 << 20;
  GW_ASSIGN_OR_RETURN(TextReader reader, TextReader::Open(path, TextReader::kCsvRows));
  Lines lines;
  for (size_t bytes = 0; lines.size() < kLines && (bytes < kBytes || lines.size() < 3);) {
    GW_ASSIGN_OR_RETURN(const absl::string_view text, reader.Next());
    if (text.empty()) break;
    bytes += text.size();
    if (!Dialect::IsBlank(text)) lines.push_back({reader.line(), std::string(text)});
  }
  return lines;
}

bool MeansMissing(absl::string_view text) {
  static const auto* const kMarks = new std::set<std::string>{
      "na", "n/a", "<na>", "none", "null",   "nil",     "missing", "?",     "-",     "--",
      ".",  "\\n", "#n/a", "#na",  "#name?", "#value!", "#div/0!", "#ref!", "#num!", "#null!"};
  return text.size() < 8 && kMarks->contains(absl::AsciiStrToLower(text));
}

bool Dialect::IsBlank(absl::string_view line) {
  return line.find_first_not_of(" \t,;|\"\x01\x1a") == line.npos;
}

void Dialect::Split(absl::string_view line, Fields& fields) const {
  fields.clear();
  const char *at = line.data(), *const end = at + line.size();
  while (true) {
    while (at < end && *at == ' ') ++at;
    const char* const begin = at;
    // A quote within a field, as in 5" disk, is only a character.
    const bool quoting = at < end && *at == '"';
    for (bool quoted = false; at < end && (quoted || *at != delimiter); ++at)
      quoted ^= quoting && *at == '"';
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

std::optional<double> ParseNumber(absl::string_view field, char decimal) {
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

absl::StatusOr<Dialect> Dialect::Sniff(const std::string& path, const DataOptions& options,
                                       const Names& known) {
  GW_ASSIGN_OR_RETURN(const Lines lines, FirstLines(path));
  if (lines.empty()) return Invalid(path, ": it is empty");
  Dialect dialect{options.separator.empty() ? FindDelimiter(lines) : options.separator[0]};
  GW_ASSIGN_OR_RETURN(dialect.decimal, options.decimal.empty()
                                           ? FindDecimal(path, lines, dialect.delimiter)
                                           : options.decimal[0]);
  const Widths widths = UsualWidths(dialect, lines);
  dialect.columns = widths.filled;
  if (dialect.columns == 0) {
    return Invalid(path, ":", lines.back().number,
                   ": there is no row of numbers up to this line, '", Printable(lines.back().text),
                   "'");
  }
  Preamble preamble(options, known, lines, widths.written, dialect);
  for (const KeptLine& line : lines) {
    const absl::StatusOr<bool> taken = preamble.Take(line);
    if (!taken.ok()) return Annotate(taken.status(), absl::StrCat(path, ":", line.number));
    if (!*taken) break;
  }
  if (const absl::Status status = preamble.Finish(); !status.ok())
    return Invalid(path, ":", status.message());
  return dialect;
}

bool Dialect::HasNoRows(const std::string& path, const Names& names) {
  const absl::StatusOr<Lines> lines = FirstLines(path);
  if (!lines.ok() || lines->size() != 1) return lines.ok() && lines->empty();
  return std::ranges::any_of(kDelimiters, [&](char delimiter) {
    const Names own = NamesIn(Census({delimiter}, lines->front().text).fields);
    return std::set(own.begin(), own.end()) == std::set(names.begin(), names.end());
  });
}

}  // namespace gradwire
