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

  const Workload& workload() const { return workload_; }
  const std::string& device_name() const { return device_name_; }

  // Runs the model on the options' data.
  absl::Status ForEachBatch(const Inference::Visit& visit) {
    return ForEachBatch(*workload_.data, visit);
  }

  // The inputs whose columns Score needs. The others were absent or ignored in the last training.
  Names NeededColumns() const;
  // Returns the outputs for rows of raw cells. There is one column for each of the model's inputs,
  // with `rows` cells, or with none if it is absent. Bars divide the values of one cell.
  absl::StatusOr<std::vector<float>> Score(const std::vector<std::vector<std::string>>& columns,
                                           int64_t rows);

 private:
  absl::Status ForEachBatch(const DataSource& data, const Inference::Visit& visit);

  Workload workload_;
  int64_t batch_size_ = 0;
  std::string device_name_;
  std::unique_ptr<Backend> backend_;
  std::unique_ptr<Executor> executor_;
};

// Turns whole rows of a model's outputs into probabilities. The loss must not be `mse`.
void ToProbabilities(const SampleSpec& spec, absl::Span<float> outputs);

}  // namespace gradwire
