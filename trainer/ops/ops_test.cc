#include <google/protobuf/text_format.h>

#include "common/base/testing.h"
#include "trainer/ops/compile.h"

namespace gradwire {
namespace {

absl::StatusOr<Graph> Resolve(const std::string& rest, std::optional<Loss> loss = {}) {
  v1::Program program;
  EXPECT_TRUE(google::protobuf::TextFormat::ParseFromString(R"(
      inputs { name: "x" shape: [2, 7, 5] }
      inputs { name: "ids" shape: 3 ids: true }
      parameters { name: "k" shape: [3, 2, 3, 2] uniform: 1 }
      parameters { name: "w" shape: [4, 70] constant: 0 }
      output: "y")" + rest,
                                                            &program));
  return Compile(program, {6, true}, loss);
}

absl::StatusOr<Graph> Node(const std::string& text) {
  return Resolve("nodes { output: 'y' " + text + "}");
}

TEST(CompileTest, WorksOutShapesAndDropsUnusedNodes) {
  const Graph graph = Must(Resolve(R"(
      nodes { inputs: "x" output: "unused" unary { function: RELU } }
      nodes { inputs: ["x", "k"] output: "c" conv { stride: [2, 1] padding: 1 } }
      nodes { inputs: "c" output: "y" max_pool { kernel: 3 } })"));
  EXPECT_EQ(graph.output_shape, Shape({3, 1, 2}));
  std::vector<std::string> nodes;
  nodes.reserve(graph.instructions.size());
  for (const Graph::Instruction& instruction : graph.instructions)
    nodes.push_back(instruction.node);
  // To channels-last and back, and no copy in between.
  EXPECT_THAT(nodes, testing::ElementsAre("c", "c", "y", "y"));
}

TEST(CompileTest, NamesWhatIsWrong) {
  EXPECT_ERROR(Node("inputs: 'z' flatten {}"), "node 'y': 'z' is no input");
  EXPECT_ERROR(Node("inputs: 'x'"), "no operator");
  EXPECT_ERROR(Node("flatten {}"), "takes at least 1 input, not 0");
  EXPECT_ERROR(Node("inputs: 'x' unary {}"), "names no function");
  EXPECT_ERROR(Node("inputs: 'ids' softmax {}"), "'ids' holds ids, not floats");
  EXPECT_ERROR(Node("inputs: ['w', 'x'] gather {}"), "holds floats, not ids");
  EXPECT_ERROR(Node("inputs: ['x', 'w'] linear {}"), "does not fit input [batch, 2, 7, 5]");
  EXPECT_ERROR(Node("inputs: ['x', 'w'] conv {}"), "weight [4, 70] does not fit");
  EXPECT_ERROR(Node("inputs: ['x', 'k', 'w'] conv {}"), "bias is [4, 70], not [3]");
  EXPECT_ERROR(Node("inputs: ['x', 'k'] conv { stride: 0 }"), "stride must be from 1");
  EXPECT_ERROR(Node("inputs: ['x', 'k'] conv { groups: 2 }"), "in 2 groups");
  EXPECT_ERROR(Node("inputs: 'x' max_pool {}"), "kernel must be from 1");
  EXPECT_ERROR(Node("inputs: 'x' max_pool { kernel: 6 }"), "window of 6 does not fit");
  EXPECT_ERROR(Node("inputs: 'x' max_pool { kernel: 2 padding: 2 }"), "nothing but padding");
  EXPECT_ERROR(Node("inputs: ['x', 'w'] binary { function: ADD }"), "do not broadcast");
  EXPECT_ERROR(Node("inputs: 'x' slice { axis: 1 start: 1 count: 2 }"), "outside axis 1");
  EXPECT_ERROR(Node("inputs: 'w' identity {}"), "one entry for each sample");
  EXPECT_ERROR(Resolve("parameters { name: 'x' constant: 0 }"), "used twice");
  EXPECT_ERROR(Resolve("parameters { name: 'b' }"), "parameter 'b': it needs an initializer");
  EXPECT_ERROR(Resolve("parameters { name: 'b' shape: 2 values { data: 1 } }"), "but 1 initial");
  EXPECT_ERROR(Resolve("nodes { inputs: 'x' output: 'y' flatten {} }", Loss::kMse),
               "depends on no parameter");
  EXPECT_ERROR(Resolve("nodes { inputs: ['x', 'k'] output: 'y' conv {} }", Loss::kCrossEntropy),
               "[batch, classes]");
}

TEST(CompileTest, RefusesWhateverMixesSamples) {
  for (const char* op : {"reduce { axes: 0 }", "softmax { axis: -4 }", "layer_norm {} inputs: 'w'",
                         "concat {}", "slice { count: 1 }", "gather { axis: 1 } inputs: 'ids'",
                         "reshape { shape: [2, -1] }", "reshape { shape: [-1, 4] }"}) {
    EXPECT_ERROR(Node(absl::StrCat("inputs: 'x' ", op)), "across the batch axis") << op;
  }
  // Each sample against each other one.
  EXPECT_ERROR(Resolve(R"(nodes { inputs: "x" output: "f" flatten {} }
                          nodes { inputs: "f" output: "t" transpose { order: [1, 0] } }
                          nodes { inputs: ["f", "t"] output: "y" mat_mul {} })"),
               "do not broadcast");
}

}  // namespace
}  // namespace gradwire
