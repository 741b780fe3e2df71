#pragma once

#include "trainer/data/sample_spec.h"
#include "trainer/executor/executor.h"
#include "trainer/job/reporter.h"

namespace gradwire {

// Adds up the loss, the accuracy and the AUC of some rows. Each row counts by its weight.
class Tally {
 public:
  // `spec` must outlive it.
  explicit Tally(const SampleSpec& spec) : spec_(&spec) {}

  void Add(const Batch& batch, const Executor::Result& result);
  // What it has added up, for another's Merge, in this process or in one of the same release.
  std::string Serialize() const;
  absl::Status Merge(absl::string_view serialized);

  Scores Finish();

 private:
  struct Sums {
    double loss = 0;
    double weight = 0;
    double correct = 0;
  };

  // A row of a model with two classes.
  struct Ranked {
    float score = 0;
    // It is negated for a row of class 0.
    float weight = 0;
  };

  std::optional<float> Auc();

  const SampleSpec* spec_;
  Sums sums_;
  std::vector<Ranked> ranked_;
};

// The first of the largest.
int64_t PredictedClass(absl::Span<const float> logits);

}  // namespace gradwire
