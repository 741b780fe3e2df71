// Finite differences check the reference back end, and the others are held to it.

#include <cmath>
#include <random>

#include "common/base/testing.h"
#include "tests/conformance/deferred_backend.h"
#include "trainer/backend/cpu/cpu_backend.h"
#include "trainer/executor/executor.h"
#include "trainer/models/builder.h"
#include "trainer/models/models.h"
#include "trainer/ops/initializer.h"

namespace gradwire {
namespace {

using Tensors = std::vector<std::vector<float>>;

// A chain of convolutions, pools and ReLUs with random sizes, then linear layers that share a
// weight.
v1::Program RandomProgram(uint32_t seed) {
  std::mt19937 random(seed);
  const auto pick = [&](int64_t low, int64_t high) {
    return low + int64_t(random() % (high - low + 1));
  };
  ProgramBuilder model("random");
  auto x = model.Input("x", {pick(1, 3), pick(3, 9), pick(3, 9)});
  for (int layer = pick(0, 5); layer > 0; --layer) {
    const int64_t kernel = pick(1, std::min<int64_t>({3, x.shape[1], x.shape[2]}));
    if (const int kind = pick(0, 3); kind == 0) {
      x = model.Relu(x);
    } else if (kind == 1) {
      x = model.MaxPool(x, {kernel, pick(1, 3), pick(0, kernel / 2)});
    } else {
      x = model.Conv(
          absl::StrCat("conv", layer), x,
          {pick(0, 3) ? pick(1, 4) : 17, kernel, pick(1, 2), pick(0, 2), pick(0, 1) == 1});
    }
  }
  x = model.Linear("fc", model.Flatten(x), 3);
  const auto shared = model.Parameter("shared", {3, 3}, 1);
  return Must(model.Build(model.Linear(model.Relu(model.Linear(x, shared)), shared)));
}

// A program with fixed inputs and weights. Its objective is a fixed weighted sum of the output.
class Probe {
 public:
  Probe(const v1::Program& program, Backend& backend)
      : executor_(Must(Executor::Create(program, backend, 5))) {
    for (int i = 0; i < program.parameters_size(); ++i) {
      Initialize(program.parameters(i), 1, executor_->parameter(i));
    }
    std::mt19937 random(1);
    for (float& value : executor_->input(0)) value = std::normal_distribution<float>()(random);
  }

  absl::Span<float> parameter(int index) { return executor_->parameter(index); }

  double Objective(int rows) {
    executor_->ParametersChanged();
    const absl::Span<const float> output = Must(executor_->Forward(rows));
    output_.assign(output.begin(), output.end());
    double sum = 0;
    for (size_t i = 0; i < output.size(); ++i) {
      sum += double{output[i]} * (executor_->output_gradient()[i] = std::cos(i));
    }
    return sum;
  }

  // Each parameter's gradient, then the output. A parameter is spoiled as soon as its gradient is
  // handed over, as a pserver's answer may do.
  Tensors Run(int rows) {
    Objective(rows);
    Tensors results(executor_->graph().parameter_count), saved = results;
    EXPECT_OK(executor_->Backward([&](int index, const float* gradient) {
      const absl::Span<float> values = parameter(index);
      results[index].assign(gradient, gradient + values.size());
      saved[index].assign(values.begin(), values.end());
      std::fill(values.begin(), values.end(), NAN);
    }));
    for (size_t i = 0; i < saved.size(); ++i) {
      std::copy(saved[i].begin(), saved[i].end(), parameter(i).begin());
    }
    results.push_back(output_);
    return results;
  }

 private:
  const std::unique_ptr<Executor> executor_;
  std::vector<float> output_;
};

TEST(ReferenceTest, GradientsMatchFiniteDifferences) {
  int checked = 0, kinks = 0;
  const auto backend = NewReferenceBackend();
  for (uint32_t seed = 0; seed < 60; ++seed) {
    const v1::Program program = RandomProgram(seed);
    Probe probe(program, *backend);
    const Tensors gradients = probe.Run(2);
    const double middle = probe.Objective(2);
    for (int p = 0; p < program.parameters_size(); ++p) {
      for (size_t i = 0; i < gradients[p].size(); i += 1 + gradients[p].size() / 12) {
        constexpr float kStep = 1.0f / 256;
        float& weight = probe.parameter(p)[i];
        const float original = std::exchange(weight, weight + kStep);
        const double right = (probe.Objective(2) - middle) / kStep;
        weight = original - kStep;
        const double left = (middle - probe.Objective(2)) / kStep;
        weight = original;
        // Across a ReLU's or a pool's kink there is no one slope. The shared weight's curvature
        // also parts the two sides, but leaves their mean exact.
        if (std::abs(right - left) > (program.parameters(p).name() == "shared" ? 2e-2 : 4e-4)) {
          ++kinks;
          continue;
        }
        ++checked;
        ASSERT_NEAR(gradients[p][i], (left + right) / 2, 3e-4 + std::abs(right - left) / 2)
            << "seed " << seed << ", " << program.parameters(p).name() << "[" << i << "]";
      }
    }
  }
  EXPECT_GT(checked, 10 * kinks);
}

void ExpectConformance(const v1::Program& program, Backend& backend, float tolerance) {
  const auto reference = NewReferenceBackend();
  Probe expected_probe(program, *reference), actual_probe(program, backend);
  // A larger batch moves the arena, and a repeated one reuses its kernels.
  for (const int rows : {2, 5, 1, 2}) {
    const Tensors expected = expected_probe.Run(rows), actual = actual_probe.Run(rows);
    for (size_t t = 0; t < expected.size(); ++t) {
      ASSERT_FALSE(expected[t].empty());
      ASSERT_THAT(actual[t], testing::Pointwise(testing::FloatNear(tolerance), expected[t]))
          << "tensor " << t << " with " << rows << " rows of " << program.DebugString();
    }
  }
}

TEST(ConformanceTest, OneDnnMatchesTheReference) {
  for (uint32_t seed = 0; seed < 150 && !HasFailure(); ++seed) {
    ExpectConformance(RandomProgram(seed), *NewCpuBackend(1 + seed % 2), 1e-5);
  }
  ExpectConformance(Must(LoadModel("lenet")), *NewCpuBackend(2), 1e-5);
}

TEST(ConformanceTest, TheExecutorWorksWithSeparateMemoryAndALateStream) {
  for (uint32_t seed = 0; seed < 20 && !HasFailure(); ++seed) {
    DeferredBackend backend;
    ExpectConformance(RandomProgram(seed), backend, 0);
  }
}

}  // namespace
}  // namespace gradwire
