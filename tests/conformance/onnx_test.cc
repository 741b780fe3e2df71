// ONNX's own node tests, from the package libonnx-testdata, and round trips through ONNX files.

#include "trainer/onnx/onnx.h"

#include <onnx/onnx_pb.h>

#include <cstring>
#include <filesystem>
#include <map>
#include <regex>

#include "absl/strings/str_split.h"
#include "common/base/file.h"
#include "common/base/testing.h"
#include "tests/conformance/probe.h"
#include "tests/conformance/random_program.h"
#include "trainer/backend/cpu/cpu_backend.h"
#include "trainer/backend/reference/reference_backend.h"

namespace gradwire {
namespace {

namespace fs = std::filesystem;

constexpr char kNodeTests[] = "/usr/share/libonnx-testdata/data/node";

// Gelu is newer than the tests, and is checked against PyTorch instead.
constexpr char kOperators[] =
    "Abs Add AveragePool BatchNormalization Clip Concat Conv Div Dropout Elu Erf Exp Expand "
    "Flatten "
    "Gather Gemm GlobalAveragePool HardSigmoid HardSwish Identity LayerNormalization LeakyRelu Log "
    "LogSoftmax MatMul MaxPool Mul Neg Pad Reciprocal ReduceMean ReduceSum Relu Reshape Sigmoid "
    "Slice "
    "Softmax Softplus Split Sqrt Squeeze Sub Tanh Transpose Unsqueeze";

// The cases that are refused, with a part of the reason that is given.
constexpr std::pair<const char*, const char*> kRefused[] = {
    {".*int8.*", "only float32"},
    {".*pool_3d.*", "1 or 2 spatial axes"},
    {"(edge|reflect)_pad", "mode="},
    {"identity_(opt|sequence)", "not a tensor"},
    {"reshape_allowzero_reordered|slice_start_out_of_bounds|split_zero_size_splits", "no elements"},
};

template <typename Message>
Message Read(const fs::path& path) {
  Message message;
  EXPECT_TRUE(message.ParseFromString(Must(ReadFile(path)))) << path;
  return message;
}

// With its tensors as initializers, which makes the floats among them parameters.
absl::StatusOr<v1::Program> ImportCase(onnx::ModelProto model, const fs::path& data) {
  onnx::GraphProto& graph = *model.mutable_graph();
  for (int i = 0; i < graph.input_size() && graph.input(i).type().has_tensor_type(); ++i) {
    *graph.add_initializer() = Read<onnx::TensorProto>(data / absl::StrCat("input_", i, ".pb"));
    graph.mutable_initializer()->rbegin()->set_name(graph.input(i).name());
  }
  GW_RETURN_IF_ERROR(WriteFileAtomically(TempPath("case.onnx"), {model.SerializeAsString()}));
  std::vector<std::string> notes;
  GW_ASSIGN_OR_RETURN(ImportedModel imported, ImportOnnx(TempPath("case.onnx"), notes));
  return std::move(imported.program);
}

void ExpectOutput(const std::string& name, const v1::Program& program, const std::string& raw,
                  Backend& backend) {
  std::vector<float> expected(raw.size() / sizeof(float));
  std::memcpy(expected.data(), raw.data(), raw.size());
  Probe probe(program, backend);
  if (name.ends_with("training_mode")) {
    std::copy(expected.begin(), expected.end(), probe.targets().begin());
    EXPECT_LT(probe.TrainingLoss(), 1e-12);
    return;
  }
  const std::vector<float> actual = probe.Predict();
  ASSERT_EQ(actual.size(), expected.size());
  for (size_t i = 0; i < expected.size(); ++i) {
    ASSERT_NEAR(actual[i], expected[i], 2e-6 + 1e-5 * std::abs(expected[i])) << i;
  }
}

TEST(NodeTest, EachCasePassesOrIsRefusedForItsReason) {
  ASSERT_TRUE(fs::exists(kNodeTests)) << "install libonnx-testdata, as ./dev test does";
  std::map<std::string, int> passed;
  for (const absl::string_view op : absl::StrSplit(kOperators, ' ')) passed[std::string(op)] = 0;
  Probe::Checked checked;
  for (const fs::path& folder : fs::directory_iterator(kNodeTests)) {
    const std::string name = folder.filename().string().substr(5);
    const auto model = Read<onnx::ModelProto>(folder / "model.onnx");
    const std::string& op = model.graph().node(0).op_type();
    if (model.graph().node_size() != 1 || !passed.contains(op)) continue;
    // Their masks come from NumPy's generator.
    if (name.starts_with("training_dropout") && name.find("zero_ratio") == name.npos) continue;
    SCOPED_TRACE(name);
    const fs::path data = folder / "test_data_set_0";
    const absl::StatusOr<v1::Program> program = ImportCase(model, data);
    const auto refused = std::find_if(std::begin(kRefused), std::end(kRefused), [&](auto& entry) {
      return std::regex_match(name, std::regex(entry.first));
    });
    if (refused != std::end(kRefused)) {
      EXPECT_ERROR(program, refused->second);
      continue;
    }
    EXPECT_OK(program);
    if (!program.ok()) continue;
    const std::string expected = Read<onnx::TensorProto>(data / "output_0.pb").raw_data();
    const auto reference = NewReferenceBackend();
    ExpectOutput(name, *program, expected, *reference);
    ExpectOutput(name, *program, expected, *NewCpuBackend(2));
    Probe(*program, *reference).ExpectTrueGradients(checked);
    ++passed[op];
  }
  int total = 0;
  for (const auto& [op, count] : passed) {
    EXPECT_GT(count, 0) << op;
    total += count;
  }
  EXPECT_GT(checked.smooth, 10 * checked.kinks);
  RecordProperty("passed", total);
}

TEST(RoundTripTest, AnExportedProgramComesBackWithTheSameOutputs) {
  const auto backend = NewReferenceBackend();
  for (uint32_t seed = 0; seed < 500 && !HasFailure(); ++seed) {
    SCOPED_TRACE(seed);
    const v1::Program program = RandomProgram(seed);
    std::vector<absl::Span<const float>> weights;
    for (const v1::Parameter& p : program.parameters()) weights.emplace_back(p.values().data());
    const std::string path = TempPath("trip.onnx");
    ASSERT_OK(ExportOnnx(program, weights, path, seed % 4 == 0 ? 0 : 1 << 30));
    std::vector<std::string> notes;
    Probe original(program, *backend), imported(Must(ImportOnnx(path, notes)).program, *backend);
    original.Choose(3);
    imported.Choose(3);
    ExpectClose({imported.Predict()}, {original.Predict()}, 1e-6);
  }
}

}  // namespace
}  // namespace gradwire
