#include "tools/launch/line_splitter.h"

#include <utility>

namespace gradwire {

std::vector<LineSplitter::Line> LineSplitter::Feed(absl::string_view bytes) {
  std::vector<Line> lines;
  for (const char c : bytes) {
    const bool after_return = std::exchange(after_return_, c == '\r');
    if (c == '\n') {
      lines.push_back({std::exchange(pending_, "")});
    } else if (c == '\r') {
      if (!after_return && !pending_.empty()) lines.push_back({pending_, true});
    } else {
      if (after_return) pending_.clear();
      if (pending_.size() == kMaxLength) {
        lines.push_back({pending_});
        pending_.clear();
      }
      pending_ += c;
    }
  }
  return lines;
}

std::vector<LineSplitter::Line> LineSplitter::Finish() {
  if (after_return_ || pending_.empty()) return {};
  return {{std::exchange(pending_, "")}};
}

}  // namespace gradwire
