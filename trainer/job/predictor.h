#pragma once

#include "trainer/job/inference.h"
#include "trainer/job/workload.h"

namespace gradwire {

// A trained model that is ready to evaluate or to predict. It is for one thread at a time.
class Predictor {
 public:
  // `options` are valid. With kScoring they name no data, and rows come through Score.
  static absl::StatusOr<std::unique_ptr<Predictor>> Open(const JobOptions& options,
                                                         Workload::Purpose purpose);
  // A model on the CPU whose weights come from elsewhere: its parameters from SetParameters, and
  // its rows from `read_rows`. It stays on the calling thread, and computes on `threads`.
  static absl::StatusOr<std::unique_ptr<Predictor>> ForScoring(v1::Program program, int threads,
                                                               ReadRows read_rows);

  const Workload& workload() const { return workload_; }
  const std::string& device_name() const { return device_name_; }

  // Runs the model on the options' data.
  absl::Status ForEachBatch(const Inference::Visit& visit);

  // The inputs whose columns Score needs. The others were absent or ignored in the last training.
  Names NeededColumns() const;
  // Returns the outputs for these rows.
  absl::StatusOr<std::vector<float>> Score(const DataSource& rows);
  // `values` has one entry for each of the program's parameters.
  void SetParameters(absl::Span<const std::vector<float>> values);

 private:
  // Stands for the rows of the present call, so that one Inference serves all calls.
  struct PresentRows : DataSource {
    int64_t size() const override { return rows->size(); }
    absl::Status Read(int64_t row, Sample& sample) const override {
      return rows->Read(row, sample);
    }
    void Prefetch(absl::Span<const int64_t> soon) const override { rows->Prefetch(soon); }

    const DataSource* rows = nullptr;
  };

  // Follows the opening of the workload.
  absl::Status Prepare(const JobOptions& options, ReadRows read_rows);
  absl::Status ForEachBatch(const DataSource& rows, const Inference::Visit& visit);

  Workload workload_;
  std::string device_name_;
  std::unique_ptr<Backend> backend_;
  std::unique_ptr<Executor> executor_;
  PresentRows present_;
  std::unique_ptr<Inference> inference_;
};

// Whether a row's outputs stand for one class, and which that is.
bool HasClasses(const SampleSpec& spec);
int64_t ClassOf(absl::Span<const float> outputs);

// Turns whole rows of a model's outputs into probabilities. The loss must not be `mse`.
void ToProbabilities(const SampleSpec& spec, absl::Span<float> outputs);

}  // namespace gradwire
