#include "trainer/data/log_header.h"

#include <algorithm>
#include <array>
#include <map>
#include <set>
#include <tuple>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "trainer/data/csv_cells.h"
#include "trainer/data/parquet.h"
#include "trainer/data/thousands.h"

namespace gradwire {
namespace {

// What a line has, if it is cut at one delimiter.
struct Census {
  // Whether a row with these cells could stand under that header.
  bool Fits(const Census& header) const { return used <= header.used && header.used <= cells; }
  bool IsMostlyFilled() const { return 2 * filled > used && 2 * used > cells; }

  size_t cells = 0;
  // Without the empty cells at its end.
  size_t used = 0;
  size_t filled = 0;
  // The cells that have a number or a label's word, and those that have an expected name.
  size_t values = 0;
  size_t known = 0;
};

Census CensusOf(Cells cells, const std::set<std::string>& known) {
  Census census{cells.size()};
  for (size_t i = 0; i < cells.size(); ++i) {
    if (cells[i].empty()) continue;
    census.used = i + 1;
    ++census.filled;
    const bool value = LabelOfCell(cells[i], '.').has_value();
    census.values += value;
    census.known +=
        !value && (IsClickName(cells[i]) || known.contains(absl::AsciiStrToLower(cells[i])));
  }
  return census;
}

struct Guess {
  // The better guess has a header that most lines fit, then more of the expected names, then more
  // rows that fit, and then more columns.
  std::tuple<bool, size_t, size_t, size_t> merit;
  char delimiter = ',';
  std::optional<size_t> header;
  size_t columns = 1;
};

// Titles may come before the header, but a line that may be a row is never passed over.
Guess FindHeader(const std::vector<Census>& lines, char delimiter, bool surely_has_one) {
  // A column may be named 2024, but many rows may have the word "click".
  const size_t mixed_lines = std::ranges::count_if(
      lines, [](const Census& line) { return line.known > 0 && line.values > 0; });
  Guess best;
  for (size_t i = 0; i < lines.size(); ++i) {
    const Census& line = lines[i];
    const auto fits = [&](const Census& other) { return other.Fits(line); };
    const auto is_row = [&](const Census& above) {
      return above.values > 0 && above.known == 0 && above.Fits(line) && above.IsMostlyFilled();
    };
    const bool names = line.values == 0 || surely_has_one ||
                       (line.known > 0 && mixed_lines == 1 && line.values + 1 < line.filled);
    if (!names || (line.known == 0 && (line.used < 2 || !line.IsMostlyFilled())) ||
        std::any_of(lines.begin(), lines.begin() + i, is_row)) {
      continue;
    }
    const size_t rows = std::count_if(lines.begin() + i + 1, lines.end(), fits);
    const std::tuple merit(2 * (rows + 1) > lines.size(), line.known, rows, line.used);
    if (merit > best.merit) best = {merit, delimiter, i, line.used};
  }
  return best;
}

Guess WithNoHeader(const std::vector<Census>& lines, char delimiter) {
  std::map<size_t, size_t> widths;
  Guess best;
  for (const Census& line : lines) {
    const std::tuple<bool, size_t, size_t, size_t> merit(false, 0, ++widths[line.cells],
                                                         line.cells);
    if (line.cells > 1 && merit > best.merit) best = {merit, delimiter, std::nullopt, line.cells};
  }
  return best;
}

// It is a comma if the first number with a sure decimal mark has one. Where commas also divide the
// cells, "3,17" may as well be a list.
char DecimalOf(const std::vector<KeptLine>& lines, char delimiter) {
  if (delimiter == ',') return '.';
  CellSplitter splitter;
  for (const KeptLine& line : lines) {
    for (const absl::string_view cell : splitter.Split(line.text, delimiter)) {
      for (const char mark : {'.', ','}) {
        if (absl::StrContains(cell, mark) && ParseNumber(cell, mark) &&
            !MayGroupThousands(cell, mark))
          return mark;
      }
    }
  }
  return '.';
}

}  // namespace

bool IsClickName(absl::string_view name) {
  return std::ranges::any_of(
      std::array{"label", "labels", "target", "click", "clicked", "is_click", "is_clicked", "clk"},
      [name](const char* usual) { return absl::EqualsIgnoreCase(name, usual); });
}

absl::StatusOr<Dialect> SniffLog(const std::string& path, const DataOptions& options,
                                 const Names& known) {
  GW_ASSIGN_OR_RETURN(const std::vector<KeptLine> lines, FirstLines(path));
  if (lines.empty()) return Dialect();
  std::set<std::string> expected;
  for (const std::string& name : known) expected.insert(absl::AsciiStrToLower(name));
  // A Parquet file's rows come with commas and a header, whatever the flags say of text.
  const bool parquet = IsParquet(path);
  const std::optional<bool> header = parquet ? true : options.header;
  const std::string delimiters = parquet                     ? ","
                                 : options.separator.empty() ? "\t,;|\x01"
                                                             : options.separator;

  CellSplitter splitter;
  Guess named, unnamed;
  for (const char delimiter : delimiters) {
    std::vector<Census> censuses;
    censuses.reserve(lines.size());
    for (const KeptLine& line : lines)
      censuses.push_back(CensusOf(splitter.Split(line.text, delimiter), expected));
    named = std::ranges::max(named, FindHeader(censuses, delimiter, header.value_or(false)), {},
                             &Guess::merit);
    unnamed = std::ranges::max(unnamed, WithNoHeader(censuses, delimiter), {}, &Guess::merit);
  }
  if (parquet) named = {.header = 0, .columns = splitter.Split(lines[0].text, ',').size()};
  // A header that neither fits the rows nor has an expected name is a row, cut at the wrong places.
  const bool has_header = header.value_or(std::get<0>(named.merit) || std::get<1>(named.merit) > 0);
  const Guess& guess = has_header && named.header ? named : unnamed;

  Dialect dialect{.delimiter = guess.delimiter, .columns = guess.columns};
  if (!parquet)
    dialect.decimal =
        options.decimal.empty() ? DecimalOf(lines, guess.delimiter) : options.decimal[0];
  if (!guess.header) return dialect;
  const KeptLine& line = lines[*guess.header];
  for (const absl::string_view name :
       splitter.Split(line.text, guess.delimiter).first(guess.columns))
    dialect.names.emplace_back(name);
  dialect.header_text = line.text;
  dialect.first_line = line.number + 1;
  return dialect;
}

}  // namespace gradwire
