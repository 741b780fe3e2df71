#include <google/protobuf/text_format.h>

#include <cmath>

#include "common/base/testing.h"
#include "trainer/ops/graph.h"
#include "trainer/ops/loss.h"

namespace gradwire {
namespace {

absl::StatusOr<Graph> Resolve(const std::string& rest) {
  v1::Program program;
  EXPECT_TRUE(google::protobuf::TextFormat::ParseFromString(R"(
      inputs { name: "x" shape: [2, 7, 5] }
      parameters { name: "k" shape: [3, 2, 3, 2] uniform: 1 }
      parameters { name: "w" shape: [4, 70] constant: 0 }
      output: "y")" + rest,
                                                            &program));
  return ResolveGraph(program, 6);
}

TEST(GraphTest, WorksOutShapesAndDropsUnusedNodes) {
  const Graph graph = Must(Resolve(R"(
      nodes { inputs: "x" output: "unused" relu {} }
      nodes { inputs: ["x", "k"] output: "c" conv { stride: [2, 1] padding: 1 } }
      nodes { inputs: "c" output: "p" max_pool { kernel: 3 } }
      nodes { inputs: "p" output: "y" flatten {} })"));
  ASSERT_EQ(graph.nodes.size(), 3u);
  EXPECT_EQ(graph.values[graph.nodes[0].output].shape, Shape({6, 3, 4, 6}));
  EXPECT_EQ(graph.values[graph.output].shape, Shape({6, 3 * 1 * 2}));
}

TEST(GraphTest, NamesWhatIsWrong) {
  const auto node = [](const std::string& text) {
    return Resolve("nodes { output: 'y' " + text + "}");
  };
  EXPECT_ERROR(node("inputs: 'z' relu {}"), "node 'y': 'z' is no input");
  EXPECT_ERROR(node("inputs: 'x'"), "no operator");
  EXPECT_ERROR(node("relu {}"), "takes 1 input, not 0");
  EXPECT_ERROR(node("inputs: ['x', 'w'] linear {}"), "2 axes, not [batch, 2, 7, 5]");
  EXPECT_ERROR(node("inputs: ['x', 'w'] conv {}"), "weight [4, 70] does not fit");
  EXPECT_ERROR(node("inputs: ['x', 'k', 'w'] conv {}"), "bias [4, 70] does not fit");
  EXPECT_ERROR(node("inputs: ['x', 'x'] conv {}"), "'x' is out of place");
  EXPECT_ERROR(node("inputs: ['x', 'k'] conv { stride: 0 }"), "stride must be from 1");
  EXPECT_ERROR(node("inputs: 'x' max_pool {}"), "kernel must be from 1");
  EXPECT_ERROR(node("inputs: 'x' max_pool { kernel: 6 }"), "6x6 window does not fit");
  EXPECT_ERROR(node("inputs: 'x' max_pool { kernel: 2 padding: 2 }"), "at most half");
  EXPECT_ERROR(node("inputs: ['x', 'k'] conv {}"), "[batch, classes]");
  EXPECT_ERROR(node("inputs: 'x' flatten {}"), "depends on no parameter");
  EXPECT_ERROR(Resolve("parameters { name: 'x' constant: 0 }"), "used twice");
  EXPECT_ERROR(Resolve("parameters { name: 'b' }"), "parameter 'b': it needs an initializer");
  EXPECT_ERROR(Resolve("parameters { name: 'b' shape: 2 values { data: 1 } }"), "but 1 initial");
}

TEST(LossTest, MatchesAHandComputationAndSurvivesHugeLogits) {
  const std::vector<float> logits = {0, std::log(3.0f), 1e30f, -1e30f};
  std::vector<float> gradient(4);
  const LossTotals totals = CrossEntropy(logits, {0, 0}, 2, absl::MakeSpan(gradient));
  EXPECT_NEAR(totals.loss_sum, std::log(4.0), 1e-7);
  EXPECT_EQ(totals.correct, 1);
  EXPECT_THAT(gradient, testing::Pointwise(testing::FloatEq(), {-1.5f, 1.5f, 0.0f, 0.0f}));
}

}  // namespace
}  // namespace gradwire
