#include <algorithm>

#include "common/base/report.h"
#include "trainer/data/dialect.h"
#include "trainer/data/lines.h"
#include "trainer/data/text_sources.h"

namespace gradwire {
namespace {

struct Csv : LineFormat {
  using LineFormat::LineFormat;

  bool IsRow(const Line& line) const override {
    return line.number >= dialects[line.file].first_line && !Dialect::IsBlank(line.text);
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
      if (!status.ok()) return Annotate(status, columns.Describe(i));
    }
    return absl::OkStatus();
  }

  std::vector<Dialect> dialects;
  Columns columns;
};

}  // namespace

absl::StatusOr<Source> OpenCsv(const std::vector<std::string>& paths, const SampleSpec& spec,
                               const DataOptions& options, std::vector<std::string>& notes) {
  const auto csv = std::make_shared<Csv>(paths);
  for (const std::string& path : paths) {
    GW_ASSIGN_OR_RETURN(const Dialect dialect, Dialect::Sniff(path, options.header));
    const Dialect& first = csv->dialects.empty() ? dialect : csv->dialects[0];
    // As `split` leaves them, only the first may have a header.
    if (dialect.columns != first.columns ||
        (!dialect.names.empty() && dialect.names != first.names)) {
      return Invalid(path, ": its columns differ from those of ", paths[0]);
    }
    csv->dialects.push_back(dialect);
  }
  const Dialect& first = csv->dialects[0];
  absl::StatusOr<Columns> columns = Columns::Map(first.columns, first.names, spec, options);
  if (!columns.ok())
    return Annotate(columns.status(), absl::StrCat(paths[0], ":", first.first_line));
  csv->columns = *std::move(columns);
  if (const std::optional<size_t> label = csv->columns.guessed()) {
    notes.push_back(absl::StrCat(paths[0], ": the label is taken to be last, in ",
                                 csv->columns.Describe(*label), "; see --label_column"));
  }

  return OpenLines(csv, spec, options.shuffle_window);
}

}  // namespace gradwire
