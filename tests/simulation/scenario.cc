#include "tests/simulation/scenario.h"

#include <algorithm>
#include <cmath>

#include "common/base/random.h"
#include "common/plan/transpiler.h"

namespace gradwire::simulation {
namespace {

enum Name : uint64_t { kShape, kSize, kRule, kValue, kAbsent, kWeight, kOptimizer };

}  // namespace

Scenario::Scenario(uint64_t seed, uint32_t trainer_count) : seed_(seed) {
  trainers = trainer_count != 0 ? trainer_count : 1 + Draw({kShape, 0}, 4);
  steps = Draw({kShape, 1}, 7);
  // Now and then a model that needs several messages.
  const bool large = Draw({kShape, 2}, 40) == 0;
  v1::Program program;
  for (uint64_t i = 0, count = 1 + Draw({kShape, 3}, 5); i < count; ++i) {
    program.add_parameters()->set_name("t" + std::to_string(i));
    program.mutable_parameters(i)->add_shape(1 + Draw({kSize, i}, large ? 120'000 : 40));
  }
  plan = *Transpile(program, {.pservers = static_cast<int>(1 + Draw({kShape, 4}, 4)),
                              .block_bytes = static_cast<int64_t>(4 + Draw({kShape, 5}, 100)) *
                                             (large ? 2000 : 1),
                              .placement = static_cast<Placement>(Draw({kShape, 6}, 3))});
  for (int i = 0; i < program.parameters_size(); ++i) {
    v1::TensorSpec& spec = *plan.mutable_trainer()->mutable_tensors(i);
    spec.set_group(i % 2);
    if (Draw({kRule, uint64_t(i)}, 5) == 0) spec.set_rule(v1::TensorSpec::RULE_ASSIGN);
    for (v1::PserverProgram& pserver : *plan.mutable_pservers()) *pserver.mutable_tensors(i) = spec;
  }
  RunSequentially();
}

uint64_t Scenario::Draw(std::initializer_list<uint64_t> name, uint64_t range) const {
  uint64_t key = seed_;
  for (const uint64_t part : name) key = RandomAt(key, part);
  return key % range;
}

Tensors Scenario::StartingValues(uint32_t trainer) const {
  Tensors tensors;
  for (const v1::Parameter& parameter : plan.trainer().program().parameters()) {
    std::vector<float>& values = tensors.emplace_back(parameter.shape(0));
    for (size_t i = 0; i < values.size(); ++i) {
      values[i] = Draw({kValue, trainer, tensors.size(), i}, 2001) / 1000.0f - 1;
    }
  }
  return tensors;
}

Tensors Scenario::Gradients(uint32_t trainer, uint64_t step, const Tensors& weights) const {
  Tensors gradients = weights;
  for (std::vector<float>& values : gradients) {
    std::reverse(values.begin(), values.end());
    for (float& value : values) value = value / (trainer + 3) + weights[0][0] / (step + 6);
  }
  return gradients;
}

bool Scenario::IsAbsent(uint32_t trainer, uint64_t step, size_t tensor) const {
  return Draw({kAbsent, trainer, step}, 8) == 0 || Draw({kAbsent, trainer, step, tensor}, 6) == 0;
}

v1::Hyperparameters Scenario::HyperparametersOf(uint64_t step) const {
  v1::Hyperparameters hyperparameters;
  hyperparameters.set_average(Draw({kOptimizer, 0}, 2));
  hyperparameters.set_clip_norm(Draw({kOptimizer, 1, step}, 3) == 0 ? 0.5f : 0);
  for (uint64_t group = 0; group < 2; ++group) {
    v1::Optimizer& optimizer = *hyperparameters.add_groups();
    if (Draw({kOptimizer, 5, group}, 3) == 0) {
      v1::Adam& adam = *optimizer.mutable_adam();
      adam.set_lr(0.1f / step);
      adam.set_beta1(0.75);
      adam.set_beta2(0.5);
      adam.set_eps(1e-8f);
      continue;
    }
    v1::Sgd& sgd = *optimizer.mutable_sgd();
    sgd.set_lr(0.1f / (step + group));
    sgd.set_momentum(Draw({kOptimizer, 2, group}, 2) * 0.9f);
    sgd.set_nesterov(sgd.momentum() > 0 && Draw({kOptimizer, 3, group}, 2));
    sgd.set_weight_decay(Draw({kOptimizer, 4, group}, 2) * 0.01f);
  }
  return hyperparameters;
}

v1::Commit Scenario::CommitOf(uint32_t trainer, uint64_t step) const {
  v1::Commit commit;
  commit.set_samples(1 + Draw({kWeight, trainer, step}, 3));
  commit.set_weight(commit.samples());
  commit.set_loss_sum(1.0 / (trainer + step));
  *commit.mutable_hyperparameters() = HyperparametersOf(step);
  for (int i = plan.trainer().tensors_size(); i-- > 0;) {
    if (IsAbsent(trainer, step, i)) commit.add_absent(i);
  }
  return commit;
}

// Shares no code with the pserver or its kernels.
void Scenario::RunSequentially() {
  versions = {StartingValues(0)};
  totals.resize(steps + 1);
  Tensors velocities;
  for (const std::vector<float>& values : versions[0]) velocities.emplace_back(values.size());
  Tensors second_moments = velocities;
  std::vector<int> updates(velocities.size());
  const auto assigned = [&](size_t t) {
    return plan.trainer().tensors(t).rule() == v1::TensorSpec::RULE_ASSIGN;
  };

  for (uint64_t step = 1; step <= steps; ++step) {
    const v1::Hyperparameters hyperparameters = HyperparametersOf(step);
    for (uint32_t trainer = 0; trainer < trainers; ++trainer) {
      totals[step].set_samples(totals[step].samples() + CommitOf(trainer, step).samples());
      totals[step].set_loss_sum(totals[step].loss_sum() + CommitOf(trainer, step).loss_sum());
    }
    Tensors weights = versions.back(), merged(weights.size());
    for (uint32_t trainer = 0; trainer < trainers; ++trainer) {
      const Tensors gradients = Gradients(trainer, step, weights);
      const float weight = CommitOf(trainer, step).weight() /
                           (hyperparameters.average() ? double(totals[step].samples()) : 1);
      for (size_t t = 0; t < weights.size(); ++t) {
        if (IsAbsent(trainer, step, t)) continue;
        if (assigned(t) && merged[t].empty()) merged[t] = gradients[t];
        if (assigned(t)) continue;
        merged[t].resize(weights[t].size());
        for (size_t i = 0; i < merged[t].size(); ++i) merged[t][i] += weight * gradients[t][i];
      }
    }

    double squares = 0;
    for (size_t t = 0; t < merged.size(); ++t) {
      for (const double value : merged[t]) squares += assigned(t) ? 0 : value * value;
    }
    const float clip = hyperparameters.clip_norm();
    const float scale = clip > 0 ? std::min(1.0, clip / (std::sqrt(squares) + 1e-6)) : 1;

    for (size_t t = 0; t < merged.size(); ++t) {
      const v1::Optimizer& optimizer = hyperparameters.groups(t % 2);
      updates[t] += !merged[t].empty();
      if (optimizer.has_adam() && !assigned(t)) {
        const float lr = optimizer.adam().lr() / (1 - std::pow(0.75, updates[t]));
        const float root = std::sqrt(1 - std::pow(0.5, updates[t]));
        for (size_t i = 0; i < merged[t].size(); ++i) {
          const float gradient = merged[t][i] * scale;
          const float mean = velocities[t][i] += 0.25f * (gradient - velocities[t][i]);
          const float square = second_moments[t][i] =
              0.5f * second_moments[t][i] + 0.5f * (gradient * gradient);
          weights[t][i] -= lr * (mean / (std::sqrt(square) / root + 1e-8f));
        }
        continue;
      }
      const v1::Sgd& sgd = optimizer.sgd();
      for (size_t i = 0; i < merged[t].size(); ++i) {
        const float gradient = merged[t][i] * scale + sgd.weight_decay() * weights[t][i];
        const float velocity = velocities[t][i] = sgd.momentum() * velocities[t][i] + gradient;
        const float change = sgd.nesterov() ? gradient + sgd.momentum() * velocity : velocity;
        weights[t][i] = assigned(t) ? merged[t][i] : weights[t][i] - sgd.lr() * change;
      }
    }
    versions.push_back(weights);
  }
}

std::vector<float*> Pointers(Tensors& tensors) {
  std::vector<float*> pointers(tensors.size());
  for (size_t i = 0; i < tensors.size(); ++i) pointers[i] = tensors[i].data();
  return pointers;
}

}  // namespace gradwire::simulation
