#include "trainer/ops/precision.h"

#include <map>

namespace gradwire {
namespace {

using Buffer = Graph::Buffer;
using Instruction = Graph::Instruction;

template <typename... Ops>
bool Is(const Op& op) {
  return (std::holds_alternative<Ops>(op) || ...);
}

// How many of its first inputs an instruction multiplies in bf16.
size_t FactorsOf(const Op& op) { return Is<ProductOp, ConvOp>(op) ? 2 : 0; }

// Marks what must be float32 whatever writes it.
void KeepFloat32(Graph& graph) {
  graph.buffers[graph.output].keeps_float32 = true;
  for (const Graph::Lookup& lookup : graph.lookups) {
    if (lookup.gradient != Graph::kNone) graph.buffers[lookup.gradient].keeps_float32 = true;
  }
  for (const auto& [op, inputs, outputs, node, all_reduce] : graph.instructions) {
    // A bias, the lines, and all that has one number for each channel.
    std::vector<int> kept;
    if (FactorsOf(op) > 0 && inputs.size() == 3) kept = {inputs[2]};
    if (Is<AffineOp>(op)) kept = {inputs[1]};
    if (Is<BatchNormOp>(op)) {
      kept = inputs;
      kept.insert(kept.end(), outputs.begin(), outputs.end());
    }
    for (const int buffer : kept) graph.buffers[buffer].keeps_float32 = true;
  }
}

// Whether an operand has this type. A batch normalization's lines do not count.
bool Reads(const Graph& graph, const Instruction& instruction, DType type) {
  for (size_t i = 0; i < instruction.inputs.size(); ++i) {
    const Buffer& buffer = graph.buffers[instruction.inputs[i]];
    if (buffer.type == type && buffer.count > 0 && !(Is<AffineOp>(instruction.op) && i == 1))
      return true;
  }
  return false;
}

void ChooseTypes(Graph& graph) {
  // A buffer that is only ever a factor may as well be rounded when it is written.
  std::vector<bool> factor(graph.buffers.size()), other(graph.buffers.size());
  for (const Instruction& instruction : graph.instructions) {
    for (size_t i = 0; i < instruction.inputs.size(); ++i)
      (i < FactorsOf(instruction.op) ? factor : other)[instruction.inputs[i]] = true;
  }
  for (size_t index = 0; index < graph.instructions.size(); ++index) {
    const Instruction& instruction = graph.instructions[index];
    const bool exact = Is<SumOp, NormalizeOp, SoftmaxOp, LossOp>(instruction.op) ||
                       (index < graph.forward_count && Reads(graph, instruction, DType::kFloat32));
    const bool narrows =
        FactorsOf(instruction.op) > 0 || (Reads(graph, instruction, DType::kBFloat16) && !exact);
    for (const int output : instruction.outputs) {
      Buffer& buffer = graph.buffers[output];
      if (buffer.type == DType::kFloat32 && buffer.kind == Buffer::kTemporary && buffer.count > 0 &&
          !buffer.keeps_float32 && (narrows || (factor[output] && !other[output]))) {
        buffer.type = DType::kBFloat16;
      }
    }
  }
}

// Gives each factor that is still float32 a rounded copy, just before its first use. Several
// layers' weights are rounded together, which saves a GPU most of those launches.
void RoundFactors(Graph& graph) {
  std::vector<Instruction> all;
  std::map<int, int> rounded;
  // The RoundOp that takes further weights.
  std::optional<size_t> open;
  const size_t forward_count = graph.forward_count;
  for (size_t index = 0; index < graph.instructions.size(); ++index) {
    Instruction& instruction = graph.instructions[index];
    for (size_t i = 0; i < FactorsOf(instruction.op); ++i) {
      int& input = instruction.inputs[i];
      if (graph.buffers[input].type == DType::kBFloat16) continue;
      if (!rounded.contains(input)) {
        const bool weights = graph.buffers[input].kind == Buffer::kParameter;
        const bool joins = weights && open && all[*open].inputs.size() < RoundOp::kMaxTensors;
        if (!joins) all.push_back({RoundOp{}, {}, {}, instruction.node});
        if (!joins && weights) open = all.size() - 1;
        Instruction& round = joins ? all[*open] : all.back();
        const int64_t count = graph.buffers[input].count;
        rounded[input] = graph.AddBuffer({.count = count, .type = DType::kBFloat16});
        std::get<RoundOp>(round.op).counts.push_back(count);
        round.inputs.push_back(input);
        round.outputs.push_back(rounded[input]);
      }
      input = rounded[input];
    }
    all.push_back(std::move(instruction));
    if (index + 1 == forward_count) graph.forward_count = all.size();
  }
  graph.instructions = std::move(all);
}

}  // namespace

void UseBFloat16(Graph& graph) {
  KeepFloat32(graph);
  ChooseTypes(graph);
  RoundFactors(graph);
}

}  // namespace gradwire
