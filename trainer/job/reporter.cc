#include "trainer/job/reporter.h"

#include <unistd.h>

#include <cmath>
#include <filesystem>
#include <nlohmann/json.hpp>
#include <numeric>

#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "common/base/fingerprint.h"
#include "common/base/report.h"

namespace gradwire {
namespace {

// Its numbers are floats, so each is written with the few digits that give the same float32 back.
// One that is not finite is written as null.
using Json = nlohmann::basic_json<nlohmann::ordered_map, std::vector, std::string, bool, int64_t,
                                  uint64_t, float>;

// A table's name comes from the user, and need not be UTF-8.
std::string ToLine(const Json& event) {
  return event.dump(-1, ' ', false, Json::error_handler_t::replace);
}

std::string Clock(double seconds) {
  const int64_t whole = std::llround(seconds);
  return whole < 3600 ? absl::StrFormat("%d:%02d", whole / 60, whole % 60)
                      : absl::StrFormat("%d:%02d:%02d", whole / 3600, whole / 60 % 60, whole % 60);
}

// A line that ends in a carriage return is overwritten by the next, also through the launcher.
void DrawTransient(const std::string& text) {
  WriteAll(STDOUT_FILENO, text + "\033[K\r", "standard output").IgnoreError();
}

// Removes the part of a line that a full disk or a crash has left at the file's end.
void DropTornLine(const std::string& path) {
  if (IsStream(path)) return;
  std::error_code ignored;
  const absl::StatusOr<MappedFile> file = MapFile(path);
  if (file.ok() && !file->bytes.empty() && file->bytes.back() != '\n')
    std::filesystem::resize_file(path, file->bytes.rfind('\n') + 1, ignored);
}

}  // namespace

std::string Scores::ToJson(const char* key, int64_t value) const {
  Json event = {{"event", "eval"}, {key, value}, {"loss", loss}};
  if (accuracy) event["accuracy"] = *accuracy;
  if (auc) event["auc"] = *auc;
  for (const auto& [field, share] : unseen) event["unseen"][field] = share;
  return ToLine(event);
}

absl::Status Reporter::AddMetricsFile(const std::string& path, bool resumes) {
  if (resumes) DropTornLine(path);
  GW_ASSIGN_OR_RETURN(Descriptor file, CreateFile(path, resumes));
  files_.emplace_back(path, std::move(file));
  return absl::OkStatus();
}

absl::Status Reporter::WriteMetrics(const std::string& line) {
  for (const auto& [path, file] : files_) {
    absl::Status status = WriteAll(file.get(), line + "\n", path);
    if (status.ok()) continue;
    DropTornLine(path);
    return status;
  }
  return absl::OkStatus();
}

absl::Status Reporter::Sync() const {
  for (const auto& [path, file] : files_) {
    // A pipe or a terminal has nothing to sync.
    if (fsync(file.get()) != 0 && errno != EINVAL) return SystemError("cannot write " + path);
  }
  return absl::OkStatus();
}

absl::Status Reporter::Step(const StepRecord& r) {
  ShowProgress(r);
  if (events_) {
    GW_RETURN_IF_ERROR(
        events_->Write(r.step, {{"train/loss", r.loss},
                                {"train/lr", r.lr},
                                {"train/samples_per_second", r.samples / r.seconds}}));
  }
  Json event = {{"event", "step"}, {"step", r.step},       {"loss", r.loss},
                {"lr", r.lr},      {"samples", r.samples}, {"seconds", r.seconds}};
  if (r.staleness) {
    const auto [steps, updates, missed] = *r.staleness;
    event["staleness"] = steps;
    event["missed_updates"] = 1.0 * missed / updates;
    staleness_ = {std::max(staleness_.steps, steps), staleness_.updates + updates,
                  staleness_.missed_updates + missed};
  }
  if (r.staleness && r.step == total_steps_) {
    Say(absl::StrFormat("staleness: at most %s ahead; an update missed %.2f others on average",
                        Count(staleness_.steps, "step"),
                        1.0 * staleness_.missed_updates / staleness_.updates));
  }
  return WriteMetrics(ToLine(event));
}

absl::Status Reporter::Tables(int64_t step, const std::vector<TableRecord>& tables) {
  std::vector<uint64_t> rows(tables[0].counts.size()), bytes = rows;
  for (const TableRecord& table : tables) {
    Json event = {{"event", "table"}, {"step", step}, {"name", table.name}};
    for (size_t i = 0; i < table.counts.size(); ++i) {
      event["rows"].push_back(table.counts[i].rows());
      event["candidates"].push_back(table.counts[i].candidates());
      event["bytes"].push_back(table.counts[i].bytes());
      rows[i] += table.counts[i].rows();
      bytes[i] += table.counts[i].bytes();
    }
    GW_RETURN_IF_ERROR(WriteMetrics(ToLine(event)));
  }
  const auto sum = [](auto& all) { return std::accumulate(all.begin(), all.end(), uint64_t{0}); };
  Say(absl::StrCat(Count(sum(rows), "row"), " in ", Count(tables.size(), "table"), ", ",
                   FormatBytes(sum(bytes)),
                   rows.size() > 1 ? "; by pserver " + absl::StrJoin(rows, ", ") : ""));
  return absl::OkStatus();
}

absl::Status Reporter::Eval(const EvalRecord& r) {
  const auto& [loss, accuracy, auc, unseen] = r.scores;
  EventFile::Scalars scalars = {{"eval/loss", loss}};
  if (accuracy) scalars.emplace_back("eval/accuracy", *accuracy);
  if (auc) scalars.emplace_back("eval/auc", *auc);
  if (events_) GW_RETURN_IF_ERROR(events_->Write(r.step, scalars));
  Say(absl::StrFormat("epoch %d  step %d  eval loss %.4f%s%s", r.epoch, r.step, loss,
                      accuracy ? absl::StrFormat("  accuracy %.2f%%", 100 * *accuracy) : "",
                      auc ? absl::StrFormat("  AUC %.4f", *auc) : ""));
  return WriteMetrics(r.scores.ToJson("step", r.step));
}

absl::Status Reporter::Best(int64_t step, float loss, int64_t last_step) {
  Say(absl::StrFormat(
      "%sthe lowest eval loss was %.4f, after step %d",
      last_step < total_steps_ ? absl::StrCat("stopped after step ", last_step, "; ") : "", loss,
      step));
  return WriteMetrics(ToLine({{"event", "best"}, {"step", step}, {"loss", loss}}));
}

absl::Status Reporter::State(int64_t step, uint64_t hash, std::optional<int> slices) {
  Json event = {{"event", "state"}, {"step", step}, {"hash", ToHex(hash)}};
  if (slices) event["slices"] = *slices;
  return WriteMetrics(ToLine(event));
}

absl::Status Reporter::Resize(int64_t step, size_t pservers, size_t trainers) {
  Say(absl::StrCat("going on with ", Count(pservers, "pserver"), " and ",
                   Count(trainers, "trainer"), " after step ", step));
  return WriteMetrics(ToLine(
      {{"event", "resize"}, {"step", step}, {"pservers", pservers}, {"trainers", trainers}}));
}

void Reporter::Begin(Progress progress, int64_t steps_before) {
  progress_ = progress;
  steps_before_ = steps_before;
  total_seconds_ = 0;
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
  if (r.samples > 0) window_.loss_sum += double{r.loss} * r.samples;
  total_seconds_ += r.seconds;
  const bool last = r.step == total_steps_;
  if (r.step > steps_before_ + 1 && !last &&
      window_.seconds < (progress_ == Progress::kBar ? 0.2 : 5))
    return;

  const std::string figures =
      absl::StrFormat("%d/%d  loss %.4f  %.0f samples/s  %s", r.step, total_steps_,
                      window_.loss_sum / window_.samples, window_.samples / window_.seconds,
                      last ? Clock(total_seconds_) + " in all"
                           : Clock(total_seconds_ / std::max<int64_t>(1, r.step - steps_before_) *
                                   (total_steps_ - r.step)) +
                                 " left");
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
