// The two forms in which `gradwire predict` writes a model's outputs.

#pragma once

#include "trainer/job/workload.h"

namespace gradwire {

struct PredictionOptions {
  bool npy = false;
  bool probabilities = false;
  Names keep_columns;
};

class PredictionWriter {
 public:
  // `workload` must outlive it. An error names the flag that does not suit the model or the data.
  static absl::StatusOr<PredictionWriter> Create(const Workload& workload,
                                                 const PredictionOptions& options);

  std::string Header() const;
  // Takes the outputs of the next rows.
  absl::StatusOr<std::string> Rows(absl::Span<const float> outputs);

 private:
  PredictionWriter(const Workload& workload, PredictionOptions options)
      : workload_(&workload), options_(std::move(options)) {}

  // The names of the columns that come from the model.
  Names OwnColumns() const;

  const Workload* workload_;
  PredictionOptions options_;
  std::unique_ptr<KeptColumns> kept_;
};

}  // namespace gradwire
