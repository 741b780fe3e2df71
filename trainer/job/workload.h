#pragma once

#include "common/job/job_options.h"
#include "trainer/client/parameter_store.h"
#include "trainer/data/dataset.h"
#include "trainer/executor/executor.h"
#include "trainer/models/models.h"

namespace gradwire {

// The model and the data of a job, checked against each other.
struct Workload {
  // With kScoring there is no data yet.
  enum Purpose { kTraining, kEvaluation, kPrediction, kScoring, kPlanning };

  // These three start as the program's own, which valid `options` may replace.
  v1::Program program;
  Source data;
  Source eval_data;

  absl::Status Open(const JobOptions& options, Purpose purpose);
  // Follows Open, for training.
  absl::Status OpenEvalData(const JobOptions& options);

  // Makes an executor for `program`, and moves the initial values into it. Unless `all`, only those
  // of frozen parameters are needed.
  absl::StatusOr<std::unique_ptr<Executor>> Load(Backend& backend, ExecutorOptions options,
                                                 uint64_t seed, bool all);

  // What the tables start with, for a store. They are valid as long as `tables` is left alone.
  absl::StatusOr<std::vector<Rows>> InitialRows() const;
  // Reads them where they are, for a model that is not trained.
  ReadRows SavedRowReader() const;

  SavedTables tables;
  // `program` before --freeze and the tables' flags, with no initial values, and with the layout of
  // the data.
  v1::Program to_save;
  // Of `program` and its initial values.
  uint64_t fingerprint = 0;
  // Of the model's graph alone. Checkpoints hold it, so it never changes.
  uint64_t structure_fingerprint = 0;
  Loss loss = Loss::kCrossEntropy;
  DType precision = DType::kFloat32;
  SampleSpec spec;
  // What --data names, and how it has been read.
  Dataset dataset;
  Reading reading;
  Notes notes;
};

}  // namespace gradwire
