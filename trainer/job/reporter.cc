#include "trainer/job/reporter.h"

#include <unistd.h>

#include <cmath>

#include "absl/strings/str_format.h"
#include "common/base/report.h"
#include "trainer/job/job_flags.h"

namespace gradwire {
namespace {

// JSON has no NaN.
std::string Json(float value) { return std::isfinite(value) ? FormatFloat(value) : "null"; }

std::string Clock(double seconds) {
  const int64_t whole = std::llround(seconds);
  return whole < 3600 ? absl::StrFormat("%d:%02d", whole / 60, whole % 60)
                      : absl::StrFormat("%d:%02d:%02d", whole / 3600, whole / 60 % 60, whole % 60);
}

// A line that ends in a carriage return is overwritten by the next, also through the launcher.
void DrawTransient(const std::string& text) {
  WriteAll(STDOUT_FILENO, text + "\033[K\r", "standard output").IgnoreError();
}

}  // namespace

std::string Scores::ToJson() const {
  return absl::StrCat(R"("loss": )", Json(loss),
                      accuracy ? R"(, "accuracy": )" + Json(*accuracy) : "",
                      auc ? R"(, "auc": )" + Json(*auc) : "");
}

absl::Status Reporter::AddMetricsFile(const std::string& path) {
  GW_ASSIGN_OR_RETURN(Descriptor file, CreateFile(path));
  files_.emplace_back(path, std::move(file));
  return absl::OkStatus();
}

absl::Status Reporter::WriteMetrics(const std::string& line) {
  for (const auto& [path, file] : files_)
    GW_RETURN_IF_ERROR(WriteAll(file.get(), line + "\n", path));
  return absl::OkStatus();
}

absl::Status Reporter::Step(const StepRecord& r) {
  ShowProgress(r);
  return WriteMetrics(absl::StrFormat(
      R"({"event": "step", "step": %d, "loss": %s, "lr": %s, "samples": %d, "seconds": %.6f})",
      r.step, Json(r.loss), Json(r.lr), r.samples, r.seconds));
}

absl::Status Reporter::Eval(const EvalRecord& r) {
  const auto& [loss, accuracy, auc] = r.scores;
  Say(absl::StrFormat("epoch %d  step %d  eval loss %.4f%s%s", r.epoch, r.step, loss,
                      accuracy ? absl::StrFormat("  accuracy %.2f%%", 100 * *accuracy) : "",
                      auc ? absl::StrFormat("  AUC %.4f", *auc) : ""));
  return WriteMetrics(
      absl::StrFormat(R"({"event": "eval", "step": %d, %s})", r.step, r.scores.ToJson()));
}

void Reporter::Say(const std::string& line) {
  ClearBar();
  if (progress_ != Progress::kNone) Print(line);
}

void Reporter::ClearBar() {
  if (std::exchange(bar_shown_, false)) DrawTransient("");
}

void Reporter::ShowProgress(const StepRecord& r) {
  window_.samples += r.samples;
  window_.seconds += r.seconds;
  window_.loss_sum += double{r.loss} * r.samples;
  total_seconds_ += r.seconds;
  const bool last = r.step == total_steps_;
  if (r.step > 1 && !last && window_.seconds < (progress_ == Progress::kBar ? 0.2 : 5)) return;

  const std::string figures =
      absl::StrFormat("%d/%d  loss %.4f  %.0f samples/s  %s", r.step, total_steps_,
                      window_.loss_sum / window_.samples, window_.samples / window_.seconds,
                      last ? Clock(total_seconds_) + " in all"
                           : Clock(total_seconds_ / r.step * (total_steps_ - r.step)) + " left");
  window_ = {};
  if (progress_ != Progress::kBar || last) {
    return Say(absl::StrCat("epoch ", r.epoch, "  step ", figures));
  }
  // Short enough for 80 columns with the launcher's prefix.
  constexpr int kWidth = 12;
  std::string bar(kWidth * r.step / total_steps_, '#');
  bar.resize(kWidth, '-');
  DrawTransient(absl::StrCat("[", bar, "] ", figures));
  bar_shown_ = true;
}

}  // namespace gradwire
