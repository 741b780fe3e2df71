// The optimizers and the learning rates that a job's options ask for.

#pragma once

#include "common/base/status.h"
#include "common/job/job_options.h"
#include "common/plan/transpiler.h"

namespace gradwire {

absl::Status CheckTableOptimizerName(const std::string& name);
// Takes options that have passed their own checks. An error names the flag.
absl::Status ValidateRecipe(const JobOptions& options);

// Returns `--optimizer`, or else the model's default. A momentum implies SGD.
std::string OptimizerName(const JobOptions& options, const v1::Program& program);
// Returns `--lr`, or else that optimizer's default for the model.
float RateOf(const JobOptions& options, const v1::Program& program, const std::string& optimizer);

// The dense tensors are group 0, and tables that differ from them form further groups. Steps count
// from 1, and all is a pure function of the step, so a step can be done again.
class Recipe {
 public:
  // `options` are valid. An error names the table whose own optimizer is not.
  static absl::StatusOr<Recipe> Create(const JobOptions& options, const v1::Program& program,
                                       int64_t total_steps);

  float RateAt(int64_t step) const { return Scheduled(groups_[0].lr, step); }
  v1::Hyperparameters HyperparametersAt(int64_t step) const;
  const std::vector<TranspileOptions::TableOptimizer>& tables() const { return tables_; }

 private:
  struct Group {
    std::string optimizer;
    float lr = 0;

    bool operator==(const Group&) const = default;
  };

  Recipe(JobOptions options, int64_t total_steps)
      : options_(std::move(options)), total_steps_(total_steps) {}
  float Scheduled(float lr, int64_t step) const;

  JobOptions options_;
  int64_t total_steps_;
  std::vector<Group> groups_;
  std::vector<TranspileOptions::TableOptimizer> tables_;
};

}  // namespace gradwire
