#include <algorithm>

#include "absl/strings/numbers.h"
#include "common/base/fingerprint.h"
#include "common/base/report.h"
#include "trainer/data/columns.h"
#include "trainer/data/dialect.h"
#include "trainer/data/text_reader.h"
#include "trainer/data/text_sources.h"
#include "trainer/data/windows.h"

namespace gradwire {
namespace {

struct Tables {
  std::vector<std::string> paths;
  std::vector<Dialect> dialects;
  Columns columns;
};

// The text of a row, and where it is.
struct Row {
  absl::string_view text;
  size_t file = 0;
  int64_t line = 0;
};

absl::Status AtRow(const Tables& tables, const Row& row, const absl::Status& status) {
  return Annotate(status, absl::StrCat(tables.paths[row.file], ":", row.line));
}

absl::Status SplitRow(const Tables& tables, const Row& row, Fields& fields) {
  const Dialect& dialect = tables.dialects[row.file];
  dialect.Split(row.text, fields);
  if (fields.size() == dialect.columns) return absl::OkStatus();
  return AtRow(
      tables, row,
      Invalid("it has ", Count(fields.size(), "field"), ", but other rows have ", dialect.columns));
}

absl::Status ParseRow(const Tables& tables, const Row& row, Sample& sample) {
  const Columns& columns = tables.columns;
  thread_local Fields fields;
  GW_RETURN_IF_ERROR(SplitRow(tables, row, fields));
  for (size_t i = 0; i < fields.size(); ++i) {
    if (columns.Ignores(i)) continue;
    // A double would round a large id.
    if (int64_t id = 0; columns.HoldsIds(i) && absl::SimpleAtoi(fields[i], &id)) {
      columns.PutId(i, id, sample);
      continue;
    }
    const std::optional<double> number = tables.dialects[row.file].Number(fields[i]);
    const absl::Status status = number ? columns.Put(i, *number, sample)
                                : fields[i].empty()
                                    ? Invalid("it is empty")
                                    : Invalid("'", Printable(fields[i]), "' is not a number");
    if (!status.ok()) return AtRow(tables, row, Annotate(status, columns.Describe(i)));
  }
  return absl::OkStatus();
}

struct TextWindow : DataSource {
  int64_t size() const override { return rows.size(); }
  absl::Status Read(int64_t row, Sample& sample) const override {
    return ParseRow(*tables, rows[row], sample);
  }

  void Add(Row row) {
    constexpr size_t kChunk = 1 << 20;
    if (chunks.empty() || chunks.back().size() + row.text.size() > chunks.back().capacity()) {
      chunks.emplace_back().reserve(std::max(kChunk, row.text.size()));
    }
    std::vector<char>& chunk = chunks.back();
    chunk.insert(chunk.end(), row.text.begin(), row.text.end());
    row.text = {chunk.data() + chunk.size() - row.text.size(), row.text.size()};
    rows.push_back(row);
  }

  std::shared_ptr<const Tables> tables;
  // They never grow past what they reserve, so the rows can point into them.
  std::vector<std::vector<char>> chunks;
  std::vector<Row> rows;
};

class TableCursor : public Cursor {
 public:
  explicit TableCursor(std::shared_ptr<const Tables> tables)
      : tables_(std::move(tables)), files_(tables_->paths, TextReader::kLines) {}

  // Its text is empty at the end.
  absl::StatusOr<Row> NextRow() {
    while (true) {
      GW_ASSIGN_OR_RETURN(const absl::string_view text, files_.Next());
      if (text.empty()) return Row();
      const Row row{text, files_.file(), files_.line()};
      if (row.line >= tables_->dialects[row.file].first_line && !Dialect::IsBlank(text)) return row;
    }
  }

  absl::StatusOr<Source> Next(int64_t rows) override {
    auto window = std::make_shared<TextWindow>();
    window->tables = tables_;
    while (window->size() < rows) {
      GW_ASSIGN_OR_RETURN(const Row row, NextRow());
      if (row.text.empty()) break;
      window->Add(row);
    }
    return window;
  }

 private:
  const std::shared_ptr<const Tables> tables_;
  TextFiles files_;
};

// Counts the rows and their fields, and parses no number.
absl::StatusOr<TextSummary> Scan(const std::shared_ptr<const Tables>& tables) {
  TextSummary summary{ListSome(tables->paths), 0, int64_t(tables->dialects[0].columns)};
  TableCursor cursor(tables);
  Fields fields;
  while (true) {
    GW_ASSIGN_OR_RETURN(const Row row, cursor.NextRow());
    if (row.text.empty()) break;
    const char delimiter = tables->dialects[row.file].delimiter;
    if (std::count(row.text.begin(), row.text.end(), delimiter) + 1 != summary.values_per_row) {
      GW_RETURN_IF_ERROR(SplitRow(*tables, row, fields));
    }
    ++summary.rows;
    summary.bytes += row.text.size();
    summary.fingerprint = Fingerprint(row.text, summary.fingerprint);
  }
  if (summary.rows == 0) return Invalid(summary.name, ": it has no rows");
  return summary;
}

}  // namespace

absl::StatusOr<Source> OpenTables(const std::vector<std::string>& paths, const SampleSpec& spec,
                                  const DataOptions& options, std::vector<std::string>& notes) {
  const auto tables = std::make_shared<Tables>();
  tables->paths = paths;
  for (const std::string& path : paths) {
    GW_ASSIGN_OR_RETURN(const Dialect dialect, Dialect::Sniff(path, options.header));
    const Dialect& first = tables->dialects.empty() ? dialect : tables->dialects[0];
    // As `split` leaves them, only the first may have a header.
    if (dialect.columns != first.columns ||
        (!dialect.names.empty() && dialect.names != first.names)) {
      return Invalid(path, ": its columns differ from those of ", paths[0]);
    }
    tables->dialects.push_back(dialect);
  }
  const Dialect& first = tables->dialects[0];
  absl::StatusOr<Columns> columns = Columns::Map(first.columns, first.names, spec, options);
  if (!columns.ok())
    return Annotate(columns.status(), absl::StrCat(paths[0], ":", first.first_line));
  tables->columns = *std::move(columns);
  if (const std::optional<size_t> label = tables->columns.guessed()) {
    notes.push_back(absl::StrCat(paths[0], ": the label is taken to be last, in ",
                                 tables->columns.Describe(*label), "; see --label_column"));
  }

  GW_ASSIGN_OR_RETURN(TextSummary summary, Scan(tables));
  if (const int64_t window = summary.Window(options.shuffle_window); window < summary.rows) {
    return NewWindowedSource(std::move(summary), window,
                             [tables] { return std::make_unique<TableCursor>(tables); });
  }
  TableCursor cursor(tables);
  GW_ASSIGN_OR_RETURN(const Source text, ReadWindow(cursor, summary.rows, summary));
  return Materialize(*text, spec, summary.rows);
}

}  // namespace gradwire
