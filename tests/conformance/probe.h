#pragma once

#include <vector>

#include "trainer/executor/executor.h"

namespace gradwire {

// A program with its initial weights on up to 5 fixed, random samples. Its errors throw.
class Probe {
 public:
  using Tensors = std::vector<std::vector<float>>;
  static constexpr int kMaxRows = 5;

  Probe(const v1::Program& program, Backend& backend,
        ExecutorOptions options = {.loss = Loss::kMse});

  absl::Span<float> parameter(int index) const { return executor_->parameter(index); }
  absl::Span<float> targets() const { return {batch_.labels.get(), size_t(outputs_)}; }

  // Takes the samples from `first` on, as a part of a batch of `global_rows`.
  void Choose(int64_t first, int64_t rows, int64_t global_rows);
  void Choose(int64_t rows) { Choose(0, rows, rows); }

  // This part's share of the mean loss in training.
  double TrainingLoss();
  std::vector<float> Predict();
  // Each parameter's contribution, empty if it has none, and then the loss. A parameter is spoiled
  // as soon as its contribution is handed over, as a pserver's answer may do.
  Tensors Train();

  // Compares a few elements of each gradient with finite differences, and counts them. It skips
  // those near a kink, such as a ReLU's, where there is no one slope.
  struct Checked {
    int smooth = 0;
    int kinks = 0;
  };
  void ExpectTrueGradients(Checked& checked);

 private:
  const v1::Program program_;
  const Loss loss_;
  const std::unique_ptr<Executor> executor_;
  int64_t outputs_ = 0;
  Batch batch_;
};

// Each tensor agrees within `tolerance` times its largest value, or times 1 if that is more.
void ExpectClose(const Probe::Tensors& actual, const Probe::Tensors& expected, float tolerance);

}  // namespace gradwire
