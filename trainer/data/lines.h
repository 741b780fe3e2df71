// Text files that have a row on each line.

#pragma once

#include <optional>

#include "absl/functional/function_ref.h"
#include "trainer/data/data_options.h"
#include "trainer/data/folders.h"
#include "trainer/data/text_reader.h"
#include "trainer/data/windows.h"

namespace gradwire {

struct Line {
  absl::string_view text;
  // Which of the paths, and the line's number there.
  size_t file = 0;
  int64_t number = 0;
};

struct Dialect;

// How such files are read. Its errors get the file and the line added.
class LineFormat {
 public:
  LineFormat(Paths paths, TextReader::Unit unit) : files(std::move(paths), unit) {}
  virtual ~LineFormat() = default;

  // As opposed to a header, a comment or a blank.
  virtual bool IsRow(const Line& line) const = 0;
  // A quick check of every row before training. Returns about how many values the row has.
  virtual absl::StatusOr<int64_t> Inspect(const Line& line) const = 0;
  virtual absl::Status Parse(const Line& line, Sample& sample) const = 0;
  // Whether training keeps the rows as text. That takes less memory than lists of ids do, each
  // trainer parses only its own rows, and most logs are read only once.
  virtual bool StaysText() const { return false; }
  // How a file writes its numbers, if that varies.
  virtual const Dialect* DialectOf(size_t /*file*/) const { return nullptr; }

  const TextFileSet files;
};

struct SampledRow {
  Line line() const { return {text, file, number}; }

  // Among all the rows, from 0.
  int64_t index = 0;
  std::string text;
  size_t file = 0;
  int64_t number = 0;
};

// What a first pass over the files has found.
struct LineSurvey {
  TextSummary summary;
  // All the rows of a small file, or else some thousands from all over it, in order.
  std::vector<SampledRow> sample;
};

absl::StatusOr<LineSurvey> SurveyLines(const LineFormat& format);

// The next row of a pass over the format's files. Its text is empty at the end.
absl::StatusOr<Line> NextRow(const LineFormat& format, TextFiles& files);
absl::Status ForEachRow(const LineFormat& format,
                        absl::FunctionRef<absl::Status(const Line&)> visit);

// What fits one window is parsed at once, unless it stays text. Otherwise a row is parsed when it
// is read, so each trainer parses only its own. Rows that are sorted by label cannot be shuffled
// window by window, so they are one window if they fit in memory, and otherwise an error.
absl::StatusOr<Source> OpenLines(const std::shared_ptr<const LineFormat>& format,
                                 const LineSurvey& survey, const SampleSpec& spec,
                                 const DataOptions& options);

}  // namespace gradwire
