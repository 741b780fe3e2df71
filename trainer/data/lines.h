// Text files that have a row on each line.

#pragma once

#include <optional>

#include "absl/functional/function_ref.h"
#include "trainer/data/array_source.h"
#include "trainer/data/folders.h"

namespace gradwire {

struct Line {
  absl::string_view text;
  // Which of the paths, and the line's number there.
  size_t file = 0;
  int64_t number = 0;
};

// How such files are read. Its errors get the file and the line added.
class LineFormat {
 public:
  explicit LineFormat(Paths paths) : paths(std::move(paths)) {}
  virtual ~LineFormat() = default;

  // As opposed to a header, a comment or a blank.
  virtual bool IsRow(const Line& line) const = 0;
  // A quick check of every row before training. Returns about how many values the row has.
  virtual absl::StatusOr<int64_t> Inspect(const Line& line) const = 0;
  virtual absl::Status Parse(const Line& line, Sample& sample) const = 0;

  const Paths paths;
};

absl::Status ForEachRow(const LineFormat& format,
                        absl::FunctionRef<absl::Status(const Line&)> visit);

// What fits one window is parsed at once. Otherwise a row is parsed when it is read, so each
// trainer parses only its own.
absl::StatusOr<Source> OpenLines(const std::shared_ptr<const LineFormat>& format,
                                 const SampleSpec& spec, std::optional<int64_t> shuffle_window);

}  // namespace gradwire
