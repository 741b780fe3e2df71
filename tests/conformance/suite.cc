#include "tests/conformance/suite.h"

#include "common/base/testing.h"
#include "tests/conformance/random_program.h"
#include "trainer/backend/reference/reference_backend.h"
#include "trainer/models/builder.h"
#include "trainer/models/models.h"
#include "trainer/ops/compile.h"

namespace gradwire {

Loss LossFor(uint32_t seed, const v1::Program& program) {
  const Loss loss = static_cast<Loss>(seed % 3);
  return Compile(program, {}, loss).ok() ? loss : Loss::kMse;
}

v1::Program LargeProgram() {
  ProgramBuilder model("large");
  const auto x = model.Input("x", {3, 31, 29});
  auto y =
      model.Sigmoid(model.BatchNorm("bn", model.Conv("conv", x, {.channels = 20, .kernel = 1})));
  y = model.Mul(y, model.Reshape(model.GlobalAveragePool(y), {20, 1, 1}));
  v1::Node pool, norm;
  pool.mutable_average_pool()->add_kernel(2);
  pool.mutable_average_pool()->add_stride(1);
  norm.mutable_layer_norm()->set_axis(2);
  y = model.Apply(norm, {model.Apply(pool, {y.name}).name, model.Parameter("scale", {28}, 1).name});
  return Must(model.Build(model.Mul(y, model.Relu(y))));
}

void ExpectConformance(const v1::Program& program, Loss loss, Backend& backend, float tolerance) {
  const auto reference = NewReferenceBackend();
  Probe expected(program, *reference, {.loss = loss}), actual(program, backend, {.loss = loss});
  // A larger batch moves the arena, and a repeated one reuses its kernels.
  for (const int rows : {2, 5, 1, 2}) {
    expected.Choose(rows);
    actual.Choose(rows);
    ExpectClose(actual.Train(), expected.Train(), tolerance);
  }
  ExpectClose({actual.Predict()}, {expected.Predict()}, tolerance);
}

void ExpectConformance(Backend& backend) {
  constexpr float kTolerance = 1e-5;
  // One odd shape should not hide the others.
  const testing::TestResult& result =
      *testing::UnitTest::GetInstance()->current_test_info()->result();
  for (uint32_t seed = 0; seed < kPrograms && result.total_part_count() < 40; ++seed) {
    SCOPED_TRACE(seed);
    const v1::Program program = RandomProgram(seed);
    ExpectConformance(program, LossFor(seed, program), backend, kTolerance);
  }
  ExpectConformance(LargeProgram(), Loss::kMse, backend, kTolerance);
  Notes notes;
  ExpectConformance(Must(LoadModel("lenet", {}, notes)).program, Loss::kCrossEntropy, backend,
                    kTolerance);
}

}  // namespace gradwire
