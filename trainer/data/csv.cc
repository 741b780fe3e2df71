#include <algorithm>

#include "common/base/report.h"
#include "trainer/data/columns.h"
#include "trainer/data/dialect.h"
#include "trainer/data/label_evidence.h"
#include "trainer/data/lines.h"
#include "trainer/data/text_sources.h"

namespace gradwire {
namespace {

struct Csv : LineFormat {
  explicit Csv(Paths paths) : LineFormat(std::move(paths), TextReader::kCsvRows) {}

  bool IsRow(const Line& line) const override {
    const Dialect& dialect = dialects[line.file];
    // Files that were joined with `cat` repeat their header.
    return line.number >= dialect.first_line && !Dialect::IsBlank(line.text) &&
           line.text != dialect.header_text;
  }

  // The fields are valid until this thread's next call.
  absl::StatusOr<const Fields*> Split(const Line& line) const {
    thread_local Fields fields;
    const Dialect& dialect = dialects[line.file];
    dialect.Split(line.text, fields);
    if (fields.size() == dialect.columns) return &fields;
    return Invalid("it has ", Count(fields.size(), "field"), ", but other rows have ",
                   dialect.columns);
  }

  absl::StatusOr<int64_t> Inspect(const Line& line) const override {
    const Dialect& dialect = dialects[line.file];
    const int64_t expected = dialect.columns;
    if (std::count(line.text.begin(), line.text.end(), dialect.delimiter) + 1 != expected) {
      GW_RETURN_IF_ERROR(Split(line).status());
    }
    return expected;
  }

  absl::Status Parse(const Line& line, Sample& sample) const override {
    GW_ASSIGN_OR_RETURN(const Fields* fields, Split(line));
    const Columns& columns = *file_columns[line.file];
    for (size_t i = 0; i < fields->size(); ++i) {
      const absl::string_view field = (*fields)[i];
      if (columns.Ignores(i)) continue;
      // A double would round a large id.
      if (const std::optional<int64_t> id = columns.ParseId(i, field)) {
        columns.PutId(i, *id, sample);
        continue;
      }
      const std::optional<double> number = dialects[line.file].Number(field);
      const absl::Status status = number ? columns.Put(i, *number, sample)
                                  : field.empty()
                                      ? Invalid("it is empty")
                                      : Invalid("'", Printable(field), "' is not a number");
      if (!status.ok()) return Annotate(status, columns.roles().Describe(i));
    }
    return absl::OkStatus();
  }

  const Dialect* DialectOf(size_t file) const override { return &dialects[file]; }

  // These have one entry for each file.
  std::vector<Dialect> dialects;
  std::vector<std::shared_ptr<const Columns>> file_columns;
};

// Leaves out the files that have nothing but a header.
absl::StatusOr<std::shared_ptr<Csv>> SniffFiles(const Paths& all, const DataOptions& options,
                                                Names known) {
  Paths paths;
  std::vector<Dialect> dialects;
  std::vector<std::pair<std::string, absl::Status>> unread;
  for (const std::string& path : all) {
    absl::StatusOr<Dialect> dialect = Dialect::Sniff(path, options, known);
    if (!dialect.ok()) {
      unread.emplace_back(path, dialect.status());
      continue;
    }
    if (dialects.empty() && !dialect->names.empty()) known = dialect->names;
    paths.push_back(path);
    dialects.push_back(*std::move(dialect));
  }
  for (const auto& [path, status] : unread) {
    if (paths.empty() || !Dialect::HasNoRows(path, known)) return status;
  }
  auto csv = std::make_shared<Csv>(std::move(paths));
  csv->dialects = std::move(dialects);
  return csv;
}

// The first file is matched with the model's record, and the others with the first.
absl::Status MatchFiles(Csv& csv, const SampleSpec& spec, const DataOptions& options,
                        const Reading& reading, std::optional<ColumnRoles> known) {
  const Paths& paths = csv.files.paths();
  const Dialect& first = csv.dialects[0];
  for (size_t i = 0; i < paths.size(); ++i) {
    const Dialect& dialect = csv.dialects[i];
    // As `split` leaves them, only the first may have a header.
    if (i > 0 && dialect.columns == first.columns &&
        (dialect.names.empty() || dialect.names == first.names)) {
      csv.file_columns.push_back(csv.file_columns[0]);
      continue;
    }
    if (i > 0 && (dialect.names.empty() || !known || known->names.empty()))
      return Invalid(paths[i], ": its columns differ from those of ", paths[0]);
    DataOptions own = options;
    // A position in a flag is one of the first file's.
    if (i > 0) own.label_column = own.ignore_columns = {};
    const absl::StatusOr<ColumnRoles> roles =
        MatchColumns({int64_t(dialect.columns), dialect.names}, spec, own, reading.history, known);
    if (!roles.ok())
      return Annotate(roles.status(), absl::StrCat(paths[i], ":", dialect.first_line));
    csv.file_columns.push_back(std::make_shared<Columns>(*roles, spec));
    if (i == 0 && !dialect.names.empty()) known = *roles;
  }
  return absl::OkStatus();
}

absl::Status CheckLabel(const Csv& csv, const LineSurvey& survey, const SampleSpec& spec) {
  const ColumnRoles& roles = csv.file_columns[0]->roles();
  if (roles.basis == ColumnRoles::kName) return absl::OkStatus();
  LabelEvidence evidence(roles, spec);
  for (const SampledRow& row : survey.sample) {
    if (csv.file_columns[row.file] != csv.file_columns[0]) continue;
    const absl::StatusOr<const Fields*> fields = csv.Split(row.line());
    for (int64_t i = 0; fields.ok() && i < roles.count; ++i) {
      if (const auto number = csv.dialects[row.file].Number((**fields)[i]))
        evidence.Add(i, *number);
    }
  }
  return Annotate(evidence.Check(), csv.files.paths()[0]);
}

}  // namespace

absl::StatusOr<Source> OpenCsv(const Paths& paths, const SampleSpec& spec,
                               const DataOptions& options, Reading& reading) {
  GW_ASSIGN_OR_RETURN(const auto known, ColumnRoles::Of(reading.layout, spec));
  GW_ASSIGN_OR_RETURN(const auto csv, SniffFiles(paths, options, known ? known->names : Names()));
  GW_RETURN_IF_ERROR(MatchFiles(*csv, spec, options, reading, known));
  GW_ASSIGN_OR_RETURN(const LineSurvey survey, SurveyLines(*csv));
  GW_RETURN_IF_ERROR(CheckLabel(*csv, survey, spec));
  const ColumnRoles& roles = csv->file_columns[0]->roles();
  roles.RecordIn(reading.layout);
  if (roles.basis == ColumnRoles::kGuess) {
    reading.notes.push_back(absl::StrCat(paths[0], ": the label is taken to be last, in ",
                                         roles.Describe(roles.labels[0]), "; see --label_column"));
  }
  return OpenLines(csv, survey, spec, options);
}

}  // namespace gradwire
