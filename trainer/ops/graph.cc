#include "trainer/ops/graph.h"

#include <algorithm>

#include "common/tensor/shape.h"

namespace gradwire {

int Graph::AddBuffer(Buffer buffer) {
  buffers.push_back(std::move(buffer));
  return buffers.size() - 1;
}

int Graph::Emit(Op op, std::vector<int> inputs, const std::vector<Contents>& outputs) {
  const bool needs_gradient =
      std::any_of(inputs.begin(), inputs.end(), [&](int i) { return buffers[i].needs_gradient; });
  Instruction instruction{std::move(op), std::move(inputs), {}, node};
  for (const auto [count, type] : outputs) {
    // Gradients come only through an instruction's first output.
    instruction.outputs.push_back(
        AddBuffer({.count = count,
                   .type = type,
                   .needs_gradient = needs_gradient && instruction.outputs.empty()}));
  }
  instructions.push_back(std::move(instruction));
  return instructions.back().outputs[0];
}

int Graph::EmitSum(int buffer, const Shape& shape, const std::vector<bool>& summed, float scale) {
  // One instruction for each run of summed axes, from the left.
  std::vector<Around> runs;
  int64_t outer = 1, inner = ElementCount(shape);
  bool open = false;
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    inner /= shape[axis];
    if (shape[axis] == 1) continue;
    if (summed[axis]) {
      if (!open) runs.push_back({.outer = outer});
      runs.back().size *= shape[axis];
      runs.back().inner = inner;
    } else {
      outer *= shape[axis];
    }
    open = summed[axis];
  }
  if (runs.empty() && scale != 1) {
    return Emit(CopyOp{{outer}, {1}, 0, outer, false, scale}, {buffer}, {outer});
  }
  for (const Around& run : runs) {
    buffer = Emit(SumOp{run, std::exchange(scale, 1)}, {buffer}, {run.outer * run.inner});
  }
  return buffer;
}

int Graph::EmitChannelTotals(const BatchNormOp& norm, std::vector<int> inputs) {
  inputs.resize(4, Absent());
  const int totals = Emit(ChannelTotalsOp{norm.images}, std::move(inputs),
                          {Contents(2 * norm.images.channels, DType::kFloat64)});
  instructions.back().all_reduce = norm.global;
  return totals;
}

Signature Graph::SignatureOf(const Instruction& instruction) const {
  Signature signature;
  for (const int input : instruction.inputs) signature.inputs.push_back(buffers[input].contents());
  for (const int output : instruction.outputs)
    signature.outputs.push_back(buffers[output].contents());
  return signature;
}

void KeepIdInstructionsFor(Graph& graph, std::vector<bool> needed) {
  for (auto i = graph.id_instructions.rbegin(); i != graph.id_instructions.rend(); ++i) {
    for (const int input : i->inputs) needed[input] = needed[input] || needed[i->output];
  }
  std::erase_if(graph.id_instructions, [&](const auto& i) { return !needed[i.output]; });
}

void MergeAxes(Sizes& shape, const std::vector<Sizes*>& strides) {
  size_t kept = 0;
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    const int64_t size = shape[axis];
    if (size == 1) continue;
    const bool joins = kept > 0 && std::all_of(strides.begin(), strides.end(), [&](Sizes* list) {
                         return (*list)[kept - 1] == (*list)[axis] * size;
                       });
    if (!joins) shape[kept++] = 1;
    shape[kept - 1] *= size;
    for (Sizes* list : strides) (*list)[kept - 1] = (*list)[axis];
  }
  shape.resize(kept);
  if (kept == 0) shape.push_back(1);
  for (Sizes* list : strides) {
    list->resize(kept);
    if (kept == 0) list->push_back(1);
  }
}

}  // namespace gradwire
