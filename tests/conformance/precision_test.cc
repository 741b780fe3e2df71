// --precision=bf16: where the compiler rounds, and oneDNN's kernels.

#include "common/base/testing.h"
#include "tests/conformance/checking_backend.h"
#include "tests/conformance/suite.h"
#include "trainer/backend/cpu/cpu_backend.h"
#include "trainer/backend/reference/reference_backend.h"
#include "trainer/models/builder.h"
#include "trainer/ops/compile.h"

namespace gradwire {
namespace {

constexpr DType kBf16 = DType::kBFloat16;

TEST(PrecisionTest, FactorsAreBf16AndWhatLeavesTheDeviceIsFloat32) {
  for (uint32_t seed = 0; seed < kPrograms && !HasFailure(); ++seed) {
    SCOPED_TRACE(seed);
    const Graph graph = Must(Compile(SuiteProgram(seed), {3, true, false, kBf16}, Loss::kMse));
    EXPECT_EQ(graph.buffers[graph.output].type, DType::kFloat32);
    for (const Graph::Buffer& buffer : graph.buffers) {
      EXPECT_TRUE(buffer.kind == Graph::Buffer::kTemporary || buffer.type != kBf16);
    }
    for (const Graph::Instruction& instruction : graph.instructions) {
      const Op& op = instruction.op;
      if (!std::holds_alternative<ProductOp>(op) && !std::holds_alternative<ConvOp>(op)) continue;
      const std::vector<Contents> inputs = graph.SignatureOf(instruction).inputs;
      for (size_t i = 0; i < inputs.size(); ++i) EXPECT_EQ(inputs[i].type == kBf16, i < 2);
    }
  }
}

// Where a slope jumps, the least rounding can change a gradient by any amount.
bool HasKinks(const v1::Program& program) {
  return std::any_of(program.nodes().begin(), program.nodes().end(), [](const v1::Node& node) {
    const int function = node.unary().function();
    return node.has_max_pool() || function == v1::Unary::RELU ||
           function == v1::Unary::LEAKY_RELU || function == v1::Unary::ABS ||
           function == v1::Unary::CLIP || function == v1::Unary::ELU ||
           function == v1::Unary::HARD_SIGMOID;
  });
}

// To first order, each tensor that is rounded adds one rounding's worth of error.
TEST(PrecisionTest, AProgramStaysWithinItsRoundingsOfFloat32) {
  const auto backend = NewReferenceBackend();
  for (uint32_t seed = 0; seed < kPrograms; ++seed) {
    SCOPED_TRACE(seed);
    const v1::Program program = SuiteProgram(seed);
    const Graph graph = Must(Compile(program, {5, true, false, kBf16}, Loss::kMse));
    const float tolerance =
        kBFloat16Rounding *
        std::count_if(graph.buffers.begin(), graph.buffers.end(),
                      [](const Graph::Buffer& buffer) { return buffer.type == kBf16; });
    Probe exact(program, *backend),
        rounded(program, *backend, {.loss = Loss::kMse, .precision = kBf16});
    exact.Choose(5);
    rounded.Choose(5);
    ExpectClose({rounded.Predict()}, {exact.Predict()}, tolerance);
    if (!HasKinks(program)) ExpectClose(rounded.Train(), exact.Train(), tolerance);
  }
}

TEST(PrecisionTest, AddingBf16ToFloat32RoundsNeither) {
  ProgramBuilder model("skip");
  const auto x = model.Input("x", {4});
  const auto large = model.Parameter("large", {4}, 1000);
  const auto combine = [&](v1::Binary::Function function, const ProgramBuilder::Value& a) {
    v1::Node node;
    node.mutable_binary()->set_function(function);
    return model.Apply(node, {a.name, large.name});
  };
  const v1::Program program = Must(
      model.Build(combine(v1::Binary::SUB, combine(v1::Binary::ADD, model.Linear("fc", x, 4)))));
  const auto backend = NewReferenceBackend();
  Probe exact(program, *backend), rounded(program, *backend, {.precision = kBf16});
  for (Probe* probe : {&exact, &rounded}) {
    std::fill_n(probe->parameter(0).data(), 4, 1000.0f);
    probe->Choose(5);
  }
  // The layer rounds its input, its weights and its output.
  ExpectClose({rounded.Predict()}, {exact.Predict()}, 3 * kBFloat16Rounding);
}

TEST(PrecisionTest, OneDnnRoundsEachKernelOnce) {
  ExpectEachKernelConforms(*NewCpuBackend(1), kBf16);
  ExpectEachKernelConforms(*NewCpuBackend(3), kBf16);
}

// With sizes that leave a rest in each loop of pointwise_conv.cc and grouped_conv.cc.
TEST(PrecisionTest, OneDnnsStandInsConformInBothPrecisions) {
  using Conv = ProgramBuilder::ConvOptions;
  const std::tuple<Shape, Conv> cases[] = {{{64, 37, 38}, {64, 1}},
                                           {{128, 5, 9}, {192, 1, 2, 0, false}},
                                           {{576, 1, 3}, {320, 1}},
                                           {{32, 9, 17}, {32, 3, 1, 1, true, 8}},
                                           {{16, 17, 31}, {16, 3, 2, 1, false, 2}},
                                           {{32, 8, 6}, {32, 3, 2, 1, true, 16}},
                                           {{48, 2, 1}, {48, 3, 1, 1, false, 3}}};
  for (const auto& [image, conv] : cases) {
    ProgramBuilder model("wide");
    const auto x = model.Conv("first", model.Input("x", {2, image[1], image[2]}), {image[0], 1});
    const v1::Program program =
        Must(model.Build(model.Conv("last", model.Conv("second", x, conv), {1, 1})));
    for (const auto& [threads, precision] :
         {std::pair(1, DType::kFloat32), {3, DType::kFloat32}, {3, kBf16}})
      ExpectEachKernelConforms(program, Loss::kMse, *NewCpuBackend(threads), precision);
  }
}

}  // namespace
}  // namespace gradwire
