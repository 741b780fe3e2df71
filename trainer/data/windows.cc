#include "trainer/data/windows.h"

#include <algorithm>
#include <future>

#include "common/base/mutex.h"

namespace gradwire {
namespace {

class WindowedSource : public DataSource {
 public:
  WindowedSource(TextSummary summary, int64_t window,
                 std::function<std::unique_ptr<Cursor>()> begin)
      : summary_(std::move(summary)), window_(window), begin_(std::move(begin)) {}

  int64_t size() const override { return summary_.rows; }
  int64_t window() const override { return window_; }
  std::optional<uint64_t> fingerprint() const override { return summary_.fingerprint; }

  absl::Status Read(int64_t row, Sample& sample) const override {
    GW_ASSIGN_OR_RETURN(const Source rows, Reach(row / window_));
    return rows->Read(row % window_, sample);
  }

 private:
  struct Window {
    int64_t index = -1;
    absl::StatusOr<Source> rows;
    // Just after these rows, unless they failed.
    std::unique_ptr<Cursor> cursor;
  };

  absl::StatusOr<Source> Reach(int64_t index) const {
    MutexLock lock(mutex_);
    if (current_.index == index) return current_.rows;
    current_ = Load(ahead_.valid() ? ahead_.get() : Window(), index);
    const int64_t next = (index + 1) * window_ < size() ? index + 1 : 0;
    ahead_ = std::async(std::launch::async, &WindowedSource::Load, this,
                        Window{index, nullptr, std::move(current_.cursor)}, next);
    return current_.rows;
  }

  Window Load(Window window, int64_t index) const {
    if (window.index == index && (!window.rows.ok() || *window.rows != nullptr)) return window;
    if (window.index >= index || window.cursor == nullptr) window = {-1, nullptr, begin_()};
    while (window.index < index) {
      const int64_t first = ++window.index * window_;
      window.rows = nullptr;
      window.rows = window.cursor->Next(std::min(window_, size() - first));
      if (!window.rows.ok()) return {index, window.rows.status()};
    }
    return window;
  }

  const TextSummary summary_;
  const int64_t window_;
  const std::function<std::unique_ptr<Cursor>()> begin_;
  mutable Mutex mutex_;
  mutable Window current_ ABSL_GUARDED_BY(mutex_);
  // Last, so that it is waited for first.
  mutable std::future<Window> ahead_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace

int64_t TextSummary::Window(std::optional<int64_t> flag) const {
  constexpr int64_t kMaxWholeBytes = 256 << 20, kWindowValues = 1 << 22;
  const int64_t usual = bytes <= kMaxWholeBytes ? rows : kWindowValues / values_per_row + 1;
  return std::min(rows, flag.value_or(usual));
}

Source NewWindowedSource(TextSummary summary, int64_t window,
                         std::function<std::unique_ptr<Cursor>()> begin) {
  return std::make_shared<WindowedSource>(std::move(summary), window, std::move(begin));
}

}  // namespace gradwire
