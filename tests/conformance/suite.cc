#include "tests/conformance/suite.h"

#include "common/base/testing.h"
#include "tests/conformance/block_program.h"
#include "tests/conformance/checking_backend.h"
#include "tests/conformance/random_program.h"
#include "trainer/backend/reference/reference_backend.h"
#include "trainer/models/builder.h"
#include "trainer/models/models.h"
#include "trainer/ops/compile.h"

namespace gradwire {

namespace {

void ForEachProgram(uint32_t programs, const std::function<void(const v1::Program&, Loss)>& check) {
  const auto run = [&](const std::string& name, const v1::Program& program, Loss loss) {
    SCOPED_TRACE(name);
    EXPECT_NO_THROW(check(program, loss));
  };
  // One odd shape should not hide the others.
  const testing::TestResult& result =
      *testing::UnitTest::GetInstance()->current_test_info()->result();
  for (uint32_t seed = 0; seed < programs && result.total_part_count() < 40; ++seed) {
    const v1::Program program = SuiteProgram(seed);
    run(absl::StrCat("seed ", seed), program, LossFor(seed, program));
  }
  run("the large program", LargeProgram(), Loss::kMse);
  Notes notes;
  run("lenet", Must(LoadModel("lenet", {}, notes)).program, Loss::kCrossEntropy);
}

}  // namespace

v1::Program SuiteProgram(uint32_t seed) {
  return seed % 8 == 7 ? BlockProgram(seed / 8) : RandomProgram(seed - seed / 8);
}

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

void ExpectEachKernelConforms(const v1::Program& program, Loss loss, Backend& backend,
                              DType precision, float tolerance) {
  const auto checking = NewCheckingBackend(backend, tolerance);
  Probe probe(program, *checking, {.loss = loss, .precision = precision});
  probe.Choose(3);
  probe.Train();
  probe.Predict();
}

void ExpectConformance(Backend& backend, uint32_t programs) {
  ForEachProgram(programs, [&](const v1::Program& program, Loss loss) {
    ExpectConformance(program, loss, backend, kTolerance);
  });
}

void ExpectEachKernelConforms(Backend& backend, DType precision, uint32_t programs,
                              float tolerance) {
  ForEachProgram(programs, [&](const v1::Program& program, Loss loss) {
    ExpectEachKernelConforms(program, loss, backend, precision, tolerance);
  });
}

}  // namespace gradwire
