#include "trainer/models/models.h"

#include "common/base/file.h"
#include "common/base/testing.h"
#include "common/tensor/shape.h"
#include "trainer/models/builder.h"

namespace gradwire {
namespace {

std::vector<std::string> Parameters(const std::string& model) {
  const v1::Program program = Must(LoadModel(model));
  std::vector<std::string> texts;
  for (const v1::Parameter& p : program.parameters()) {
    texts.push_back(p.name() + FormatShape({p.shape().begin(), p.shape().end()}));
  }
  return texts;
}

TEST(ModelsTest, BuiltInsHaveTheirDocumentedShapes) {
  EXPECT_THAT(Parameters("lenet"),
              testing::ElementsAre("conv1.weight[20, 1, 5, 5]", "conv1.bias[20]",
                                   "conv2.weight[50, 20, 5, 5]", "conv2.bias[50]",
                                   "fc.weight[10, 800]", "fc.bias[10]"));
  EXPECT_THAT(Parameters("wide_mlp"), testing::Contains("fc1.weight[500, 150528]"));
  EXPECT_THAT(Parameters("mlp"), testing::Contains("fc2.weight[10, 128]"));
  EXPECT_ERROR(LoadModel("lenet5"), "use mlp, lenet, wide_mlp, or a .textproto file");
}

TEST(ModelsTest, ReadsTextAsEditorsSaveIt) {
  const std::string path = TempPath("tiny.TEXTPROTO");
  for (const char* end : {"\n", "\r\n", "\r"}) {
    ASSERT_OK(WriteFileAtomically(
        path, {"\xef\xbb\xbf# A comment", end, "inputs { name: 'x' shape: 2 } output: 'y'", end,
               "parameters { name: 'w' shape: [3, 2] constant: 1 }", end,
               "nodes { inputs: ['x', 'w'] output: 'y' linear {} }"}));
    EXPECT_THAT(Parameters(path), testing::ElementsAre("w[3, 2]"));
  }
  ASSERT_OK(WriteFileAtomically(path, {"name: 'a'\nnodes { gelu {} }"}));
  EXPECT_ERROR(LoadModel(path), "tiny.TEXTPROTO:2:");
  ASSERT_OK(WriteFileAtomically(path, {""}));
  EXPECT_ERROR(LoadModel(path), "tiny.TEXTPROTO: the program has no inputs");
}

TEST(BuilderTest, KeepsTheFirstMistake) {
  ProgramBuilder model("wrong");
  const auto x = model.Linear("fc", model.Input("image", {1, 4, 4}), 3);
  EXPECT_ERROR(model.Build(model.Conv("conv", model.Relu(x), {})),
               "layer 'fc': it needs an input of 2 axes, not [batch, 1, 4, 4]");
}

TEST(BuilderTest, RefusesANameUsedTwice) {
  ProgramBuilder model("twice");
  const auto x = model.Linear("fc", model.Input("x", {3}), 3);
  EXPECT_ERROR(model.Build(model.Linear("fc", x, 3)), "'fc.weight': the name is used twice");
}

}  // namespace
}  // namespace gradwire
