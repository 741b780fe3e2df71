#include "tests/conformance/probe.h"

#include <algorithm>

#include "common/base/testing.h"
#include "common/tensor/random_fill.h"
#include "trainer/ops/compile.h"
#include "trainer/ops/initializer.h"

namespace gradwire {
namespace {

ExecutorOptions WithRows(ExecutorOptions options, const v1::Program& program) {
  options.max_rows = program.inputs().empty() ? 1 : Probe::kMaxRows;
  return options;
}

int64_t* AsIds(const Floats& memory) { return reinterpret_cast<int64_t*>(memory.get()); }

}  // namespace

Probe::Probe(const v1::Program& program, Backend& backend, ExecutorOptions options)
    : program_(program),
      loss_(options.loss),
      executor_(Must(Executor::Create(program, backend, WithRows(std::move(options), program)))),
      outputs_(ElementCount(Must(Compile(program)).output_shape)),
      batch_(Must(executor_->NewBatch())) {
  for (int i = 0; i < program.parameters_size(); ++i)
    Initialize(program.parameters(i), 1, parameter(i));
  Choose(1);
}

void Probe::Choose(int64_t first, int64_t rows, int64_t global_rows) {
  batch_.step = {7, first, rows, global_rows};
  for (int64_t row = 0; row < rows; ++row) {
    const uint64_t key = RandomAt(1, first + row);
    for (int i = 0; i < program_.inputs_size(); ++i) {
      const v1::Input& input = program_.inputs(i);
      const size_t size = ElementCount({input.shape().begin(), input.shape().end()});
      if (!input.ids()) FillUniform(key + i, 1, {batch_.inputs[i].get() + row * size, size});
      for (size_t j = 0; j < size && input.ids(); ++j) {
        AsIds(batch_.inputs[i])[row * size + j] = RandomAt(key, j) % 5;
      }
    }
    if (loss_ == Loss::kCrossEntropy) AsIds(batch_.labels)[row] = key % outputs_;
    for (int64_t j = 0; j < outputs_ && loss_ != Loss::kCrossEntropy; ++j) {
      batch_.labels[row * outputs_ + j] = RandomAt(~key, j) % 5 / 4.0f;
    }
  }
}

double Probe::TrainingLoss() {
  executor_->AllParametersChanged();
  return Must(executor_->Forward(batch_, Executor::kTrain)).loss_sum / batch_.step.global_rows;
}

std::vector<float> Probe::Predict() {
  executor_->AllParametersChanged();
  const absl::Span<const float> output =
      Must(executor_->Forward(batch_, Executor::kPredict)).output;
  return {output.begin(), output.end()};
}

Probe::Tensors Probe::Train() {
  const float loss = TrainingLoss();
  Tensors results(program_.parameters_size()), saved = results;
  EXPECT_OK(executor_->Backward([&](int index, const float* given, size_t ready) {
    const absl::Span<float> values = parameter(index);
    if (ready < values.size()) return;
    results[index].assign(given, given + values.size());
    saved[index].assign(values.begin(), values.end());
    std::fill(values.begin(), values.end(), NAN);
  }));
  for (size_t i = 0; i < saved.size(); ++i) {
    EXPECT_EQ(executor_->Contributes(i), !saved[i].empty());
    std::copy(saved[i].begin(), saved[i].end(), parameter(i).begin());
  }
  results.push_back({loss});
  return results;
}

void Probe::ExpectTrueGradients(Checked& checked) {
  const Tensors gradients = Train();
  const double middle = TrainingLoss();
  for (int p = 0; p < program_.parameters_size(); ++p) {
    if (program_.parameters(p).role() != v1::Parameter::TRAINED) continue;
    const size_t size = parameter(p).size();
    for (size_t i = 0; i < size; i += 1 + size / 6) {
      // The mean of the slopes on both sides, and their difference.
      const auto slopes = [&](float step) {
        const float original = parameter(p)[i], above = original + step, below = original - step;
        parameter(p)[i] = above;
        const double right = (TrainingLoss() - middle) / (above - original);
        parameter(p)[i] = below;
        const double left = (middle - TrainingLoss()) / (original - below);
        parameter(p)[i] = original;
        return std::pair((left + right) / 2, right - left);
      };
      const auto [coarse, coarse_bend] = slopes(1.0f / 64);
      const auto [fine, fine_bend] = slopes(1.0f / 128);
      // float32 puts noise of 1e-7 of the loss into each difference.
      const double tolerance = 1e-4 * std::max(middle, 0.1) + 2e-3 * std::abs(fine);
      if (std::max(std::abs(coarse - fine), std::abs(coarse_bend - 2 * fine_bend)) >
          tolerance / 4) {
        ++checked.kinks;
        continue;
      }
      ++checked.smooth;
      ASSERT_NEAR(gradients[p].empty() ? 0 : gradients[p][i], fine, tolerance)
          << program_.parameters(p).name() << "[" << i << "]";
    }
  }
}

void ExpectClose(const Probe::Tensors& actual, const Probe::Tensors& expected, float tolerance) {
  ASSERT_EQ(actual.size(), expected.size());
  for (size_t t = 0; t < expected.size(); ++t) {
    ASSERT_EQ(actual[t].size(), expected[t].size()) << "tensor " << t;
    float largest = 1;
    for (const float value : expected[t]) largest = std::max(largest, std::abs(value));
    for (size_t i = 0; i < expected[t].size(); ++i) {
      ASSERT_NEAR(actual[t][i], expected[t][i], tolerance * largest)
          << "tensor " << t << "[" << i << "]";
    }
  }
}

}  // namespace gradwire
