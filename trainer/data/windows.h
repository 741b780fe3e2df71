// Text that is read again in each epoch, a window of rows at a time.

#pragma once

#include <functional>
#include <optional>

#include "trainer/data/array_source.h"

namespace gradwire {

// One pass over the data.
class Cursor {
 public:
  virtual ~Cursor() = default;
  // The next `rows` rows, or fewer if the data ends.
  virtual absl::StatusOr<Source> Next(int64_t rows) = 0;
};

// What a first pass has found.
struct TextSummary {
  std::string name;
  int64_t rows = 0;
  int64_t values_per_row = 0;
  uint64_t bytes = 0;
  uint64_t fingerprint = 0;

  // The rows of a window. Without `--shuffle_window`, text of up to 256 MiB is one window.
  int64_t Window(std::optional<int64_t> flag) const;
};

// It holds the window that was read from last, and loads the next meanwhile. To reach any other it
// reads on, or from the start.
Source NewWindowedSource(TextSummary summary, int64_t window,
                         std::function<std::unique_ptr<Cursor>()> begin);

}  // namespace gradwire
