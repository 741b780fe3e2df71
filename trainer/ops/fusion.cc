#include "trainer/ops/fusion.h"

#include <algorithm>

namespace gradwire {
namespace {

using Instruction = Graph::Instruction;

// Whether `op` multiplies images, as its operand `image`, by a number for each sample and channel.
bool IsGate(const BinaryOp& op, size_t image, const Images& images) {
  Sizes shape = {images.samples, images.pixels, images.channels};
  Sizes dense = {images.pixels * images.channels, images.channels, 1};
  Sizes gate = {images.channels, 0, 1};
  MergeAxes(shape, {&dense, &gate});
  return op.arithmetic == Arithmetic::kMul && !op.relu && op.shape == shape &&
         op.a_strides == (image == 0 ? dense : gate) && op.b_strides == (image == 0 ? gate : dense);
}

bool IsMeanOfPixels(const SumOp& op, const Images& images) {
  return op.axis.outer == images.samples && op.axis.size == images.pixels &&
         op.scale == static_cast<float>(1.0 / images.pixels);
}

class Fuser {
 public:
  explicit Fuser(Graph& graph)
      : graph_(graph),
        instructions_(graph.instructions),
        readers_(graph.buffers.size()),
        writers_(graph.buffers.size()) {
    for (Instruction& instruction : instructions_) {
      for (const int input : instruction.inputs) readers_[input].push_back(&instruction);
      for (const int output : instruction.outputs) writers_[output] = &instruction;
    }
    // The host reads the output.
    readers_[graph.output].push_back(nullptr);
  }

  // A merged instruction takes the place of its last part, where all its inputs are ready. So the
  // loop comes to it again, and may merge it with one more.
  void Run() {
    for (Instruction& instruction : instructions_) {
      if (const auto* affine = std::get_if<AffineOp>(&instruction.op)) {
        if (affine->relu || FuseGate(instruction, affine->images)) continue;
        if (!FuseResidual(instruction)) FuseActivation(instruction);
      } else {
        FuseActivation(instruction);
      }
    }
    std::erase_if(instructions_, [](const Instruction& i) { return i.outputs.empty(); });
  }

 private:
  enum AffineInput { kX, kLines, kGate, kResidual };

  template <typename T>
  static const T* As(const Instruction* instruction) {
    return instruction == nullptr ? nullptr : std::get_if<T>(&instruction->op);
  }

  // Null unless one instruction reads the output, once.
  Instruction* SoleReader(const Instruction& instruction) const {
    const std::vector<Instruction*>& readers = readers_[instruction.outputs[0]];
    return readers.size() == 1 ? readers[0] : nullptr;
  }

  bool Has(const Instruction& affine, AffineInput input) const {
    return graph_.buffers[affine.inputs[input]].count > 0;
  }

  // `first` now also does the work of `last`.
  void Merge(Instruction& first, Instruction& last) {
    for (const int input : first.inputs)
      std::replace(readers_[input].begin(), readers_[input].end(), &first, &last);
    last.op = std::move(first.op);
    last.inputs = std::move(first.inputs);
    last.node = std::move(first.node);
    first.outputs.clear();
  }

  bool FuseGate(Instruction& affine, Images images) {
    const Instruction* norm = writers_[affine.inputs[kLines]];
    if (Has(affine, kGate) || Has(affine, kResidual) || !As<BatchNormOp>(norm)) return false;
    const int z = affine.outputs[0];
    Instruction *product = nullptr, *mean = nullptr;
    for (Instruction* reader : readers_[z]) {
      const auto* binary = As<BinaryOp>(reader);
      const auto* sum = As<SumOp>(reader);
      if (!product && binary && IsGate(*binary, reader->inputs[1] == z, images)) {
        product = reader;
      } else if (!mean && sum && IsMeanOfPixels(*sum, images)) {
        mean = reader;
      } else {
        return false;
      }
    }
    if (product == nullptr) return false;
    // The mean's gradient travels with the product's, so it would be lost if that is detached.
    if (graph_.buffers[z].needs_gradient && !graph_.buffers[product->outputs[0]].needs_gradient) {
      return false;
    }
    if (mean != nullptr) {
      const Instruction* totals = writers_[norm->inputs[0]];
      mean->op = NormalizedSumsOp{images};
      mean->inputs = {(As<ChannelTotalsOp>(totals) ? totals : norm)->inputs[0], norm->outputs[0]};
    }
    affine.inputs[kGate] = product->inputs[product->inputs[0] == z];
    Merge(affine, *product);
    return true;
  }

  bool FuseResidual(Instruction& affine) {
    Instruction* sum = SoleReader(affine);
    const auto* add = As<BinaryOp>(sum);
    if (Has(affine, kResidual) || !add || add->arithmetic != Arithmetic::kAdd ||
        add->a_strides != Sizes{1} || add->b_strides != Sizes{1}) {
      return false;
    }
    affine.inputs[kResidual] = sum->inputs[sum->inputs[0] == affine.outputs[0]];
    Merge(affine, *sum);
    return true;
  }

  void FuseActivation(Instruction& instruction) {
    Instruction* reader = SoleReader(instruction);
    const auto* unary = As<UnaryOp>(reader);
    if (unary == nullptr) return;
    const bool relu = unary->function.kind == Function::kRelu;
    auto* affine = std::get_if<AffineOp>(&instruction.op);
    auto* binary = std::get_if<BinaryOp>(&instruction.op);
    auto* product = std::get_if<ProductOp>(&instruction.op);
    if (affine && relu) {
      affine->relu = true;
    } else if (binary && relu && binary->arithmetic != Arithmetic::kDiv) {
      // A quotient's gradient needs the quotient.
      binary->relu = true;
    } else if (product && !product->activation && unary->function.SlopeUsesOutput()) {
      product->activation = unary->function;
    } else {
      return;
    }
    Merge(instruction, *reader);
  }

  Graph& graph_;
  std::vector<Instruction>& instructions_;
  // By buffer.
  std::vector<std::vector<Instruction*>> readers_;
  std::vector<const Instruction*> writers_;
};

}  // namespace

void Fuse(Graph& graph) { Fuser(graph).Run(); }

}  // namespace gradwire
