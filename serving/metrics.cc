#include "serving/metrics.h"

#include "absl/strings/str_format.h"
#include "common/base/clock.h"

namespace gradwire {
namespace {

// Writes metrics in Prometheus's text format.
class Exposition {
 public:
  void Begin(const char* name, const char* type, const char* help) {
    name_ = absl::StrCat("gradwire_serve_", name);
    absl::StrAppend(&text_, "# HELP ", name_, " ", help, "\n# TYPE ", name_, " ", type, "\n");
  }
  // `suffix` follows the name, and may have labels.
  void Sample(absl::string_view suffix, double value) {
    absl::StrAppendFormat(&text_, "%s%s %.15g\n", name_, suffix, value);
  }
  void Add(const char* name, const char* type, const char* help, double value) {
    Begin(name, type, help);
    Sample("", value);
  }

  const std::string& text() const { return text_; }

 private:
  std::string name_;
  std::string text_;
};

}  // namespace

void ServingMetrics::CountResponse(int status) {
  MutexLock lock(mutex_);
  ++responses_[status];
}

void ServingMetrics::CountInference(int64_t rows, double seconds) {
  MutexLock lock(mutex_);
  rows_ += rows;
  seconds_ += seconds;
  ++inferences_[std::ranges::lower_bound(kSeconds, seconds) - kSeconds.begin()];
}

void ServingMetrics::CountFailedUpdate() {
  MutexLock lock(mutex_);
  ++failed_updates_;
}

std::string ServingMetrics::AsText(const LiveModel::Status& model) const {
  Exposition all;
  all.Add("ready", "gauge", "Whether the model has weights.", model.structure != nullptr);
  if (model.structure) {
    all.Add("step", "gauge", "The step that answers come from.", model.step);
    all.Add("seconds_since_update", "gauge", "How long that step has been served.",
            MonotonicSeconds() - model.updated_at);
  }
  all.Add("table_rows", "gauge", "The rows of all tables.", model.table_rows);
  all.Add("table_bytes", "gauge", "The memory of all tables.", model.table_bytes);
  all.Add("updates_total", "counter", "How often the model has been loaded or updated.",
          model.updates);

  MutexLock lock(mutex_);
  all.Add("failed_updates_total", "counter", "Checkpoints that could not be used.",
          failed_updates_);
  all.Add("rows_total", "counter", "Rows that have been scored.", rows_);
  all.Begin("responses_total", "counter", "Responses, by HTTP status.");
  for (const auto& [status, count] : responses_)
    all.Sample(absl::StrCat("{code=\"", status, "\"}"), count);
  all.Begin("inference_seconds", "histogram", "From a request's last byte to its scores.");
  uint64_t count = 0;
  for (size_t i = 0; i < inferences_.size(); ++i) {
    const std::string bound = i < kSeconds.size() ? absl::StrCat(kSeconds[i]) : "+Inf";
    all.Sample("_bucket{le=\"" + bound + "\"}", count += inferences_[i]);
  }
  all.Sample("_sum", seconds_);
  all.Sample("_count", count);
  return all.text();
}

}  // namespace gradwire
