#pragma once

#include <string>
#include <vector>

#include "absl/strings/string_view.h"

namespace gradwire {

// Cuts a child's output into lines, however it arrives.
class LineSplitter {
 public:
  struct Line {
    std::string text;
    // It ended in a lone carriage return, as a progress bar does, and the next line replaces it.
    bool transient = false;
  };

  // A line longer than this is cut into pieces.
  static constexpr size_t kMaxLength = 64 << 10;

  std::vector<Line> Feed(absl::string_view bytes);
  // A last line that has no line end.
  std::vector<Line> Finish();

 private:
  std::string pending_;
  // `pending_` has been given out as transient, and a line feed would make it final.
  bool after_return_ = false;
};

}  // namespace gradwire
