#include "trainer/data/log_files.h"

#include <google/protobuf/stubs/common.h>

#include <algorithm>
#include <set>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "common/base/report.h"
#include "trainer/data/csv_cells.h"
#include "trainer/data/log_header.h"

namespace gradwire {
namespace {

constexpr size_t kMaxColumns = 10'000;

absl::Status CheckIsUtf8(absl::string_view text) {
  if (google::protobuf::internal::IsStructurallyValidUTF8(text.data(), text.size()))
    return absl::OkStatus();
  return Invalid("it is not UTF-8, so its text would get other ids; save the file as UTF-8");
}

// Sums of one byte each vectorize several times as well as std::count does.
size_t CountOf(absl::string_view text, char wanted) {
  constexpr size_t kRun = 240;
  size_t count = 0;
  for (size_t first = 0; first < text.size(); first += kRun) {
    uint8_t in_run = 0;
    for (const char each : text.substr(first, kRun)) in_run += each == wanted;
    count += in_run;
  }
  return count;
}

// Many programs write TSV with no quoting, so that a cell's own quote seems to span lines.
bool JoinsWholeRows(absl::string_view row, size_t columns) {
  if (!absl::StrContains(row, '\n')) return false;
  const std::vector<absl::string_view> lines = absl::StrSplit(row, '\n', absl::SkipEmpty());
  return std::ranges::all_of(lines, [&](auto line) { return CountOf(line, '\t') + 1 == columns; });
}

// For a file with no header: those of an earlier file or of the training data, if they fit.
Names NamesOf(size_t columns, const Names& earlier, const v1::LogLayout& layout) {
  Names names(layout.columns().begin(), layout.columns().end());
  if (earlier.size() == columns) return earlier;
  if (names.size() == columns + 1) std::erase(names, layout.label());
  if (names.size() == columns) return names;
  names.clear();
  for (size_t i = 0; i < columns; ++i) names.push_back(absl::StrCat(i));
  return names;
}

}  // namespace

ColumnNames::ColumnNames(Names names) : names_(std::move(names)) {
  for (size_t i = 0; i < names_.size(); ++i)
    by_lower_case_.emplace(absl::AsciiStrToLower(names_[i]), i);
}

absl::StatusOr<std::optional<size_t>> ColumnNames::Find(const std::string& name) const {
  std::vector<size_t> exact, alike;
  const auto [first, last] = by_lower_case_.equal_range(absl::AsciiStrToLower(name));
  for (auto each = first; each != last; ++each)
    (names_[each->second] == name ? exact : alike).push_back(each->second);
  const std::vector<size_t>& found = exact.empty() ? alike : exact;
  if (found.size() > 1) return Invalid("several columns are named '", Printable(name), "'");
  return found.empty() ? std::nullopt : std::optional(found[0]);
}

std::optional<std::string> ColumnNames::Resolve(const std::string& flagged) const {
  const absl::StatusOr<std::optional<size_t>> found = Find(flagged);
  if (!found.ok()) return flagged;
  if (const std::optional<size_t> column = *found) return names_[*column];
  const int64_t count = names_.size();
  int64_t i = 0;
  if (!absl::SimpleAtoi(flagged, &i) || i < -count || i >= count) return std::nullopt;
  if (i < 0) return names_[i + count];
  // Among columns that are named by their numbers, a number is a name.
  return std::ranges::all_of(names_[i], absl::ascii_isdigit) && !names_[i].empty()
             ? std::nullopt
             : std::optional(names_[i]);
}

absl::StatusOr<std::shared_ptr<LogFiles>> LogFiles::Open(const Paths& paths,
                                                         const DataOptions& options,
                                                         const v1::LogLayout& layout) {
  auto log = std::make_shared<LogFiles>(paths);
  Names expected(layout.columns().begin(), layout.columns().end()), first, all;
  expected.insert(expected.end(), options.label_column.begin(), options.label_column.end());
  std::set<std::string> earlier;
  for (const std::string& path : paths) {
    GW_ASSIGN_OR_RETURN(Dialect dialect, SniffLog(path, options, expected));
    if (dialect.columns > kMaxColumns)
      return Invalid(path, ": it has more than the ", kMaxColumns, " columns that a log may have");
    GW_RETURN_IF_ERROR(Annotate(CheckIsUtf8(dialect.header_text), path + ": its header"));
    // As `split` leaves them, only the first file may have a header.
    Names names = dialect.names.empty() ? NamesOf(dialect.columns, first, layout) : dialect.names;
    if (first.empty()) {
      first = names;
      expected.insert(expected.end(), names.begin(), names.end());
    }
    for (const std::string& name : names) {
      if (!earlier.contains(absl::AsciiStrToLower(name))) all.push_back(name);
    }
    for (const std::string& name : names) earlier.insert(absl::AsciiStrToLower(name));
    ColumnNames columns(std::move(names));
    const bool unlabelled = !layout.label().empty() && !columns.Resolve(layout.label()) &&
                            std::ranges::none_of(columns.all(), IsClickName);
    log->files_.push_back({std::move(dialect), std::move(columns), unlabelled});
  }
  log->all_columns_ = ColumnNames(std::move(all));
  GW_ASSIGN_OR_RETURN(log->survey_, SurveyLines(*log));
  return log;
}

bool LogFiles::IsRow(const Line& line) const {
  const File& file = files_[line.file];
  // Files that were joined with `cat` repeat their header, and perhaps their byte-order mark.
  if (line.number < file.dialect.first_line ||
      absl::StripPrefix(line.text, "\xef\xbb\xbf") == file.dialect.header_text) {
    return false;
  }
  if (!Dialect::IsBlank(line.text)) return true;
  const size_t separators = CountOf(line.text, file.dialect.delimiter);
  return file.has_empty_rows && separators + 1 == file.dialect.columns &&
         (separators > 0 || line.text == "\"\"");
}

absl::StatusOr<Cells> LogFiles::Split(const Line& line) const {
  thread_local CellSplitter splitter;
  const Dialect& dialect = files_[line.file].dialect;
  Cells cells = splitter.Split(line.text, dialect.delimiter);
  while (cells.size() > dialect.columns && cells.back().empty()) cells.remove_suffix(1);
  if (cells.size() == dialect.columns) return cells;
  return Invalid("it has ", Count(cells.size(), "field"), ", but ",
                 dialect.names.empty() ? "other rows have " : "the header has ", dialect.columns);
}

absl::StatusOr<int64_t> LogFiles::Inspect(const Line& line) const {
  const Dialect& dialect = files_[line.file].dialect;
  GW_RETURN_IF_ERROR(CheckIsUtf8(line.text));
  if (CountOf(line.text, dialect.delimiter) + 1 != dialect.columns)
    GW_RETURN_IF_ERROR(Split(line).status());
  if (dialect.delimiter == '\t' && JoinsWholeRows(line.text, dialect.columns)) {
    return Invalid(
        "a cell begins with a quote that is closed only in a later row; write that cell ",
        "between quotes, with its own quotes doubled");
  }
  // An id takes as much memory as two numbers. Only long cells make the count depend on how the
  // file is written, and with it the windows.
  constexpr size_t kBytesPerValue = 32;
  return std::max(2 * dialect.columns, line.text.size() / kBytesPerValue);
}

void LogFiles::Bind(SampleSpec spec, const std::vector<RowEncoder::Columns>& columns) {
  spec_ = std::move(spec);
  for (size_t i = 0; i < files_.size(); ++i)
    encoders_.emplace_back(spec_, columns[i], files_[i].dialect.decimal);
}

absl::Status LogFiles::Parse(const Line& line, Sample& sample) const {
  GW_ASSIGN_OR_RETURN(const Cells cells, Split(line));
  return encoders_[line.file].Encode(cells, sample);
}

}  // namespace gradwire
