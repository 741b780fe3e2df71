#pragma once

#include <optional>
#include <string>
#include <vector>

#include "common/base/file.h"
#include "proto/state.pb.h"
#include "trainer/job/event_file.h"

namespace gradwire {

enum class Progress { kNone, kLines, kBar };

struct StepRecord {
  int64_t step = 0;
  // Epochs count from 1.
  int64_t epoch = 0;
  float loss = 0;
  float lr = 0;
  int64_t samples = 0;
  double seconds = 0;

  // Only a relaxed job has these figures.
  struct Staleness {
    int64_t steps = 0;
    int64_t updates = 0;
    int64_t missed_updates = 0;
  };
  std::optional<Staleness> staleness;
};

struct TableRecord {
  std::string name;
  // There is one count for each pserver.
  std::vector<v1::TableCount> counts;
};

struct Scores {
  float loss = 0;
  // A model whose loss is the mean squared error has no accuracy.
  std::optional<float> accuracy;
  // There is an AUC only if the labels have two classes, and both occur.
  std::optional<float> auc;

  // For a saved model: each field's share of ids that have no row. It is NaN if there were no ids.
  std::vector<std::pair<std::string, float>> unseen;

  // Returns an "eval" event as one line of JSON. The given field says what was scored, as in
  // {"event":"eval","step":469,"loss":0.5,"accuracy":0.75}.
  std::string ToJson(const char* key, int64_t value) const;
};

struct EvalRecord {
  int64_t step = 0;
  int64_t epoch = 0;
  Scores scores;
};

// Tells people how a job goes, on standard output, and programs, in metrics files.
class Reporter {
 public:
  explicit Reporter(int64_t total_steps) : total_steps_(total_steps) {}
  ~Reporter() { ClearBar(); }

  // Empties the file, unless the job `resumes`.
  absl::Status AddMetricsFile(const std::string& path, bool resumes);
  void AddEventFile(EventFile file) { events_ = std::move(file); }
  // Progress is shown from this step on.
  void Begin(Progress progress, int64_t steps_before);

  absl::Status Step(const StepRecord& record);
  absl::Status Eval(const EvalRecord& record);
  // The outcome of --early_stop, in a job that has ended after `last_step`.
  absl::Status Best(int64_t step, float loss, int64_t last_step);
  absl::Status Tables(int64_t step, const std::vector<TableRecord>& tables);
  absl::Status State(int64_t step, uint64_t hash, std::optional<int> slices);
  absl::Status Resize(int64_t step, size_t pservers, size_t trainers);
  void Say(const std::string& line);
  // Waits for the metrics to be stored, since a network file system reports a failed write late.
  absl::Status Sync() const;

 private:
  absl::Status WriteMetrics(const std::string& line);
  void ShowProgress(const StepRecord& record);
  void ClearBar();

  Progress progress_ = Progress::kNone;
  const int64_t total_steps_;
  std::vector<std::pair<std::string, Descriptor>> files_;
  std::optional<EventFile> events_;
  int64_t steps_before_ = 0;
  bool bar_shown_ = false;

  // The steps since progress was last shown.
  struct {
    int64_t samples = 0;
    double seconds = 0;
    double loss_sum = 0;
  } window_;
  double total_seconds_ = 0;
  StepRecord::Staleness staleness_;
};

}  // namespace gradwire
