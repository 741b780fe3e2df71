#include <set>

#include "common/base/testing.h"
#include "tests/conformance/block_program.h"
#include "tests/conformance/suite.h"
#include "trainer/backend/reference/reference_backend.h"
#include "trainer/ops/compile.h"

namespace gradwire {
namespace {

constexpr uint32_t kBlocks = 200;

// For each AffineOp: whether it has a gate, a residual and a ReLU.
std::set<std::tuple<bool, bool, bool>> FusionsOf(const v1::Program& program) {
  std::set<std::tuple<bool, bool, bool>> fusions;
  const Graph graph = Must(Compile(program, {2, true}, Loss::kMse));
  for (const Graph::Instruction& instruction : graph.instructions) {
    const auto* affine = std::get_if<AffineOp>(&instruction.op);
    const std::vector<Contents> inputs = graph.SignatureOf(instruction).inputs;
    if (affine) fusions.emplace(inputs[2].count > 0, inputs[3].count > 0, affine->relu);
  }
  return fusions;
}

TEST(FusionTest, TheBlocksHaveEveryFusionUnlessItIsPrevented) {
  std::set<std::tuple<bool, bool, bool>> fused, apart;
  for (uint32_t seed = 0; seed < kBlocks; ++seed) {
    fused.merge(FusionsOf(BlockProgram(seed)));
    apart.merge(FusionsOf(BlockProgram(seed, false)));
  }
  EXPECT_EQ(fused.size(), 8u);
  EXPECT_THAT(apart, testing::ElementsAre(std::tuple(false, false, false)));
}

TEST(FusionTest, ChangesNoResult) {
  const auto backend = NewReferenceBackend();
  for (uint32_t seed = 0; seed < kBlocks && !HasFailure(); ++seed) {
    SCOPED_TRACE(seed);
    Probe fused(BlockProgram(seed), *backend), apart(BlockProgram(seed, false), *backend);
    for (const int rows : {1, 4}) {
      fused.Choose(rows);
      apart.Choose(rows);
      ExpectClose(fused.Train(), apart.Train(), 1e-6);
      ExpectClose({fused.Predict()}, {apart.Predict()}, 1e-6);
    }
  }
}

}  // namespace
}  // namespace gradwire
