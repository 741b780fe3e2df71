// Finite differences check the gradient rules on the reference back end, and the others are held to
// it.

#include <barrier>
#include <future>
#include <set>

#include "common/base/testing.h"
#include "tests/conformance/block_program.h"
#include "tests/conformance/deferred_backend.h"
#include "tests/conformance/probe.h"
#include "tests/conformance/suite.h"
#include "trainer/backend/cpu/cpu_backend.h"
#include "trainer/models/builder.h"
#include "trainer/ops/compile.h"

namespace gradwire {
namespace {

TEST(RandomProgramTest, CoversEveryOperatorAndFunction) {
  // Finite differences cannot check Detach, so tests/processes compares it with PyTorch.
  std::set<int> ops = {v1::Node::kIdentity, v1::Node::kDetach}, functions;
  std::set<size_t> kernels;
  for (uint32_t seed = 0; seed < kPrograms; ++seed) {
    const v1::Program program = SuiteProgram(seed);
    for (const v1::Node& node : program.nodes()) ops.insert(node.op_case());
    const Graph graph = Must(Compile(program, {2, true, true, DType::kBFloat16}, Loss::kMse));
    for (const Graph::Instruction& instruction : graph.instructions) {
      kernels.insert(instruction.op.index());
      const auto* unary = std::get_if<UnaryOp>(&instruction.op);
      if (unary != nullptr && unary->backward) functions.insert(unary->function.kind);
    }
  }
  // All but Lookup, which the host runs and no back end sees.
  EXPECT_EQ(ops.size() + 1, v1::Node::descriptor()->FindOneofByName("op")->field_count());
  EXPECT_EQ(functions.size(), v1::Unary::Function_MAX);
  EXPECT_EQ(kernels.size(), std::variant_size_v<Op>);
}

// A block's ReLU has so many inputs that every difference crosses some kinks, so here it is a tanh.
// fusion_test.cc holds the fused ReLU's gradients to those of the plain one.
v1::Program SmoothBlockProgram(uint32_t seed) {
  v1::Program program = BlockProgram(seed);
  for (v1::Node& node : *program.mutable_nodes()) {
    if (node.unary().function() == v1::Unary::RELU)
      node.mutable_unary()->set_function(v1::Unary::TANH);
  }
  return program;
}

TEST(ReferenceTest, GradientsMatchFiniteDifferences) {
  Probe::Checked checked;
  const auto backend = NewReferenceBackend();
  for (uint32_t seed = 0; seed < kPrograms && !HasFailure(); ++seed) {
    SCOPED_TRACE(seed);
    const v1::Program program = seed % 8 == 7 ? SmoothBlockProgram(seed / 8) : SuiteProgram(seed);
    Probe probe(program, *backend, {.loss = LossFor(seed, program)});
    probe.Choose(3);
    probe.ExpectTrueGradients(checked);
  }
  EXPECT_GT(checked.smooth, 10 * checked.kinks);
}

TEST(ConformanceTest, OneDnnMatchesTheReference) {
  ExpectConformance(*NewCpuBackend(1));
  ExpectConformance(*NewCpuBackend(3));
}

// Below a pool of 3x3 at most a ninth of the gradient is not zero, and below one of 1x1 all of it.
TEST(ConformanceTest, OurOwnConvolutionsMatchTheReference) {
  using Conv = ProgramBuilder::ConvOptions;
  for (const Conv& conv : {Conv{9, 3}, Conv{17, 3, 2, 1}, Conv{8, 3, 1, 2, true, 1, 2}, Conv{28, 3},
                           Conv{50, 5, 1, 2, false}}) {
    for (const int pool : {1, 3}) {
      ProgramBuilder model("sparse");
      const auto x = model.Conv("first", model.Input("x", {2, 11, 13}), {15, 1});
      const v1::Program program =
          Must(model.Build(model.MaxPool(model.Conv("second", x, conv), {pool})));
      for (const int threads : {1, 3})
        ExpectConformance(program, Loss::kMse, *NewCpuBackend(threads), 1e-5);
    }
  }
}

TEST(ConformanceTest, TheExecutorWorksWithSeparateMemoryAndALateStream) {
  for (uint32_t seed = 0; seed < 100 && !HasFailure(); ++seed) {
    SCOPED_TRACE(seed);
    DeferredBackend backend;
    ExpectConformance(SuiteProgram(seed), Loss::kMse, backend, 0);
  }
}

// What trainers with 3, 2 and 0 samples contribute together.
Probe::Tensors TrainInParts(const v1::Program& program) {
  absl::Span<double> posted[3];
  std::barrier meeting(3);
  const auto train = [&](int trainer) {
    const auto all_reduce = [&](absl::Span<double> values) {
      posted[trainer] = values;
      meeting.arrive_and_wait();
      std::vector<double> sums(values.size());
      for (size_t i = 0; i < sums.size(); ++i) sums[i] = posted[0][i] + posted[1][i] + posted[2][i];
      meeting.arrive_and_wait();
      std::copy(sums.begin(), sums.end(), values.begin());
      return absl::OkStatus();
    };
    DeferredBackend backend;
    Probe probe(program, backend, {.loss = Loss::kMse, .all_reduce = all_reduce});
    probe.Choose(std::min(5, 3 * trainer), trainer == 2 ? 0 : 3 - trainer, 5);
    return probe.Train();
  };
  auto second = std::async(std::launch::async, train, 1),
       idle = std::async(std::launch::async, train, 2);
  Probe::Tensors total = train(0);
  const Probe::Tensors more = second.get();
  for (size_t t = 0; t < total.size(); ++t) {
    if (t + 1 < total.size() && program.parameters(t).role() == v1::Parameter::STATISTIC) continue;
    std::transform(more[t].begin(), more[t].end(), total[t].begin(), total[t].begin(),
                   std::plus<>());
  }
  return total;
}

TEST(ConformanceTest, TheTrainersPartsAddUpToTheWholeBatch) {
  for (uint32_t seed = 0; seed < kPrograms && !HasFailure(); ++seed) {
    SCOPED_TRACE(seed);
    const v1::Program program = SuiteProgram(seed);
    const auto backend = NewReferenceBackend();
    Probe whole(program, *backend);
    whole.Choose(5);
    ExpectClose(TrainInParts(program), whole.Train(), 1e-6);
  }
}

}  // namespace
}  // namespace gradwire
