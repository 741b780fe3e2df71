// A log is a table whose cells may hold any text: CSV, TSV or Parquet. This class has its files as
// rows of named cells, whatever a model makes of them.

#pragma once

#include <map>

#include "trainer/data/dialect.h"
#include "trainer/data/lines.h"
#include "trainer/data/row_encoder.h"

namespace gradwire {

// The names of a file's columns. Those of a file with no header may be their positions.
class ColumnNames {
 public:
  explicit ColumnNames(Names names);

  const Names& all() const { return names_; }
  // Nothing if there is no such column. Case matters only where it tells columns apart, and a name
  // that several have is an error.
  absl::StatusOr<std::optional<size_t>> Find(const std::string& name) const;
  // The name of the column that a flag means, by its name or by its position from 0 or from -1.
  std::optional<std::string> Resolve(const std::string& flagged) const;

 private:
  Names names_;
  std::multimap<std::string, size_t> by_lower_case_;
};

class LogFiles : public LineFormat {
 public:
  // Reads the files once. `layout` is that of the model's training data, or empty.
  static absl::StatusOr<std::shared_ptr<LogFiles>> Open(const Paths& paths,
                                                        const DataOptions& options,
                                                        const v1::LogLayout& layout);
  explicit LogFiles(Paths paths) : LineFormat(std::move(paths), TextReader::kCsvRows) {}

  const LineSurvey& survey() const { return survey_; }
  const ColumnNames& columns(size_t file) const { return files_[file].columns; }
  // The columns of the first file that has any, and then those that only later files have.
  const ColumnNames& all_columns() const { return all_columns_; }
  // There is one cell for each of the file's columns. They are valid until this thread's next call.
  absl::StatusOr<Cells> Split(const Line& line) const;

  // Says what Parse makes of each file's cells.
  void Bind(SampleSpec spec, const std::vector<RowEncoder::Columns>& columns);

  bool IsRow(const Line& line) const override;
  absl::StatusOr<int64_t> Inspect(const Line& line) const override;
  absl::Status Parse(const Line& line, Sample& sample) const override;
  bool StaysText() const override { return true; }
  const Dialect* DialectOf(size_t file) const override { return &files_[file].dialect; }

 private:
  struct File {
    Dialect dialect;
    ColumnNames columns;
    // Where the label is left out, a row may have nothing but its separators.
    bool has_empty_rows = false;
  };

  std::vector<File> files_;
  ColumnNames all_columns_{{}};
  LineSurvey survey_;
  SampleSpec spec_;
  std::vector<RowEncoder> encoders_;
};

}  // namespace gradwire
