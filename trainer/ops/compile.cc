#include "trainer/ops/compile.h"

#include <algorithm>

#include "trainer/ops/fusion.h"
#include "trainer/ops/gradients.h"
#include "trainer/ops/precision.h"
#include "trainer/ops/utf8.h"

namespace gradwire {
namespace {

using Buffer = Graph::Buffer;

absl::Status SetOutput(const v1::Program& program, Lowering& lowering) {
  if (program.output().empty()) return Invalid("the program names none");
  GW_ASSIGN_OR_RETURN(const Value output, lowering.Find(program.output()));
  const bool batched = !program.inputs().empty();
  if (output.ids) return Invalid("'", program.output(), "' holds ids, not floats");
  if (batched && (output.batch_axis != 0 || output.shape[0] != lowering.options().rows)) {
    return Invalid("'", program.output(), "' is ", output.Describe(),
                   ", but its first axis must have one entry for each sample");
  }
  Graph& graph = lowering.graph();
  graph.node = program.output();
  graph.output = lowering.Plain(output).buffer;
  graph.output_shape.assign(output.shape.begin() + batched, output.shape.end());
  return absl::OkStatus();
}

void DropUnused(Graph& graph) {
  std::vector<bool> used(graph.buffers.size());
  used[graph.output] = true;
  const auto is_used = [&](const Graph::Instruction& instruction) {
    return std::any_of(instruction.outputs.begin(), instruction.outputs.end(),
                       [&](int output) { return used[output]; });
  };
  for (auto i = graph.instructions.rbegin(); i != graph.instructions.rend(); ++i) {
    if (!is_used(*i)) continue;
    for (const int buffer : i->inputs) used[buffer] = true;
    for (const int buffer : i->outputs) used[buffer] = true;
  }
  std::erase_if(graph.lookups, [&](const Graph::Lookup& lookup) { return !used[lookup.output]; });
  for (const Graph::Lookup& lookup : graph.lookups) used[lookup.ids] = true;
  KeepIdInstructionsFor(graph, used);
  std::erase_if(graph.instructions, std::not_fn(is_used));
  for (int& contribution : graph.contributions) {
    if (contribution != Graph::kNone && !used[contribution]) contribution = Graph::kNone;
  }
}

// What reaches the output only through a Detach needs no gradient.
void ClearUnreachedGradients(Graph& graph) {
  std::vector<bool> reached(graph.buffers.size());
  reached[graph.output] = true;
  for (auto i = graph.instructions.rbegin(); i != graph.instructions.rend(); ++i) {
    Buffer& output = graph.buffers[i->outputs[0]];
    output.needs_gradient = output.needs_gradient && reached[i->outputs[0]];
    if (!output.needs_gradient) continue;
    for (const int input : i->inputs) reached[input] = true;
  }
}

absl::Status AddLoss(Graph& graph, const LossOp& op, bool training) {
  const int64_t count = op.rows * op.width;
  const bool classes = op.loss == Loss::kCrossEntropy;
  if (classes && (op.width < 2 || graph.output_shape[0] != op.width)) {
    return Invalid(
        "cross_entropy needs an output of [batch, classes] with 2 or more classes, but "
        "each sample's is ",
        FormatShape(graph.output_shape), "; is --loss=bce_with_logits or mse meant?");
  }
  graph.node = "the loss";
  std::vector<int> inputs = {graph.output,
                             graph.AddBuffer({.kind = Buffer::kLabels,
                                              .count = classes ? op.rows : count,
                                              .type = classes ? DType::kInt64 : DType::kFloat32})};
  if (classes)
    inputs.push_back(graph.Emit(SoftmaxOp{{op.rows, op.width}}, {graph.output}, {count}));
  graph.losses = graph.Emit(op, inputs, {Contents(op.rows, DType::kFloat64), training ? count : 0});
  return absl::OkStatus();
}

// Returns the loss's gradient, with each sample's part times its weight.
int WeighGradient(Graph& graph, int gradient, int64_t rows) {
  const int64_t width = ElementCount(graph.output_shape);
  graph.weights = graph.AddBuffer({.kind = Buffer::kFromHost, .count = rows});
  BinaryOp op{Arithmetic::kMul, {rows, width}, {width, 1}, {1, 0}};
  MergeAxes(op.shape, {&op.a_strides, &op.b_strides});
  return graph.Emit(op, {gradient, graph.weights}, {rows * width});
}

// Gives each contribution a buffer of its own, which outlives the step.
void ClaimContributions(Graph& graph) {
  for (size_t parameter = 0; parameter < graph.contributions.size(); ++parameter) {
    int& buffer = graph.contributions[parameter];
    if (buffer == Graph::kNone) continue;
    if (graph.buffers[buffer].kind != Buffer::kTemporary) {
      const int64_t size = graph.buffers[buffer].count;
      buffer = graph.Emit(CopyOp{{size}, {1}, 0, size}, {buffer}, {size});
    }
    graph.buffers[buffer].kind = Buffer::kContribution;
    graph.buffers[buffer].index = parameter;
  }
}

}  // namespace

absl::StatusOr<Loss> ParseLoss(absl::string_view name) {
  if (name == "cross_entropy") return Loss::kCrossEntropy;
  if (name == "bce_with_logits") return Loss::kBceWithLogits;
  if (name == "mse") return Loss::kMse;
  return Invalid(name, " is unknown; use cross_entropy or bce_with_logits or mse");
}

absl::StatusOr<DType> ParsePrecision(absl::string_view name) {
  if (name == "float32") return DType::kFloat32;
  if (name == "bf16") return DType::kBFloat16;
  return Invalid("--precision=", name, " is unknown; use float32 or bf16");
}

absl::StatusOr<Graph> Compile(const v1::Program& program, const LoweringOptions& options,
                              std::optional<Loss> loss) {
  Lowering lowering(options);
  GW_RETURN_IF_ERROR(lowering.Add(program));
  GW_RETURN_IF_ERROR(Annotate(SetOutput(program, lowering), "output"));
  Graph graph = std::move(lowering.graph());
  DropUnused(graph);
  ClearUnreachedGradients(graph);
  Fuse(graph);
  if (loss) {
    GW_RETURN_IF_ERROR(
        AddLoss(graph, {*loss, options.rows, ElementCount(graph.output_shape)}, options.training));
  }
  graph.forward_count = graph.instructions.size();
  if (loss && options.training) {
    if (!graph.buffers[graph.output].needs_gradient) {
      return Invalid("the output depends on no parameter that is trained");
    }
    const int gradient = graph.losses + 1;
    AddGradients(graph, options.weighted ? WeighGradient(graph, gradient, options.rows) : gradient);
    ClaimContributions(graph);
  }
  if (options.precision == DType::kBFloat16) UseBFloat16(graph);
  return graph;
}

absl::Status ValidateProgram(const v1::Program& program) {
  if (program.inputs().empty()) return Invalid("the program has no inputs");
  GW_RETURN_IF_ERROR(CheckUtf8(program));
  if (!program.loss().empty()) {
    GW_RETURN_IF_ERROR(Annotate(ParseLoss(program.loss()).status(), "loss"));
  }
  return Compile(program).status();
}

}  // namespace gradwire
