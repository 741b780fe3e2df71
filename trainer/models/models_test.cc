#include "trainer/models/models.h"

#include "common/base/file.h"
#include "common/base/testing.h"
#include "common/tensor/shape.h"
#include "trainer/models/builder.h"
#include "trainer/models/fine_tuning.h"

namespace gradwire {
namespace {

absl::StatusOr<v1::Program> Load(const std::string& model) {
  Notes notes;
  GW_ASSIGN_OR_RETURN(Model loaded, LoadModel(model, {}, notes));
  return std::move(loaded.program);
}

std::vector<std::string> Parameters(const std::string& model) {
  const v1::Program program = Must(Load(model));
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
  EXPECT_ERROR(Load("lenet5"),
               "use mlp, lenet, wide_mlp, se_resnext50, word2vec, logistic, deepfm, or an .onnx");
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
  EXPECT_ERROR(Load(path), "tiny.TEXTPROTO:2:");
  ASSERT_OK(WriteFileAtomically(path, {""}));
  EXPECT_ERROR(Load(path), "tiny.TEXTPROTO: the program has no inputs");
}

TEST(FineTuningTest, PatternsNameTensorsOrModules) {
  const auto frozen = [](const Patterns& patterns) {
    v1::Program program = Must(Load("lenet"));
    EXPECT_OK(Freeze(patterns, program));
    std::string marks;
    for (const v1::Parameter& p : program.parameters()) marks += p.role() == p.FROZEN ? 'F' : '-';
    return marks;
  };
  EXPECT_EQ(frozen({"conv1", "fc.bias"}), "FF---F");
  EXPECT_EQ(frozen({"conv*"}), "FFFF--");
  EXPECT_EQ(frozen({"*.weight"}), "F-F-F-");
  v1::Program program = Must(Load("lenet"));
  EXPECT_ERROR(Freeze({"conv"}, program), "--freeze: 'conv' matches none of conv1.weight, ");
}

TEST(BuilderTest, KeepsTheFirstMistake) {
  ProgramBuilder model("wrong");
  const auto x = model.Conv("conv", model.Input("x", {4}), {.channels = 2, .kernel = 1});
  EXPECT_ERROR(model.Build(model.Linear("fc", model.Relu(x), 0)),
               "layer 'conv': it needs an input of 3 or 4 axes, not [batch, 4]");
}

TEST(BuilderTest, RefusesANameUsedTwice) {
  ProgramBuilder model("twice");
  const auto x = model.Linear("fc", model.Input("x", {3}), 3);
  EXPECT_ERROR(model.Build(model.Linear("fc", x, 3)), "'fc.weight': the name is used twice");
}

}  // namespace
}  // namespace gradwire
