// Each instruction's gradient rule, as further instructions.

#include "trainer/ops/gradients.h"

#include <algorithm>
#include <numeric>

#include "common/tensor/shape.h"
#include "trainer/ops/value.h"

namespace gradwire {
namespace {

std::vector<bool> Zeros(const Sizes& strides) {
  std::vector<bool> zeros(strides.size());
  for (size_t i = 0; i < strides.size(); ++i) zeros[i] = strides[i] == 0;
  return zeros;
}

class Differentiator {
 public:
  explicit Differentiator(Graph& graph)
      : graph_(graph), gradients_(graph.buffers.size(), Graph::kNone) {}

  void Run(int output_gradient) {
    gradients_[graph_.output] = output_gradient;
    for (size_t i = graph_.instructions.size(); i-- > 0;) {
      current_ = graph_.instructions[i];
      y_ = current_.outputs[0];
      dy_ = gradients_[y_];
      if (dy_ == Graph::kNone || !graph_.buffers[y_].needs_gradient) continue;
      graph_.node = current_.node;
      std::visit([&](const auto& op) { Back(op); }, current_.op);
    }
    for (Graph::Lookup& lookup : graph_.lookups) lookup.gradient = gradients_[lookup.output];
    for (size_t i = 0; i < gradients_.size(); ++i) {
      const Graph::Buffer& buffer = graph_.buffers[i];
      if (buffer.kind == Graph::Buffer::kParameter && buffer.needs_gradient) {
        graph_.contributions[buffer.index] = gradients_[i];
      }
    }
  }

 private:
  int In(size_t input) const { return current_.inputs[input]; }
  int64_t SizeOf(size_t input) const { return graph_.buffers[In(input)].size; }
  bool Wants(size_t input) const {
    return input < current_.inputs.size() && graph_.buffers[In(input)].needs_gradient;
  }

  void Give(size_t input, int gradient) {
    if (!Wants(input)) return;
    const int earlier = gradients_[In(input)];
    const int64_t size = SizeOf(input);
    gradients_[In(input)] = earlier == Graph::kNone
                                ? gradient
                                : graph_.Emit(BinaryOp{Arithmetic::kAdd, {size}, {1}, {1}},
                                              {earlier, gradient}, {size});
  }

  // The gradient of `input` is what this instruction gives.
  void Give(size_t input, Op op, std::vector<int> inputs) {
    if (Wants(input)) Give(input, graph_.Emit(std::move(op), std::move(inputs), {SizeOf(input)}));
  }

  void GiveBias(int64_t width) {
    if (!Wants(2)) return;
    Give(2, graph_.EmitSum(dy_, {graph_.buffers[y_].size / width, width}, {true, false}));
  }

  template <typename T>
  static T Reversed(T op) {
    op.backward = true;
    return op;
  }

  void Back(const ProductOp& op) {
    const auto [batches, m, n, k, ta, tb, has_bias] = op;
    if (ta) {
      Give(0, ProductOp{batches, k, m, n, tb, true}, {In(1), dy_});
    } else {
      Give(0, ProductOp{batches, m, k, n, false, !tb}, {dy_, In(1)});
    }
    if (tb) {
      Give(1, ProductOp{batches, n, k, m, true, ta}, {dy_, In(0)});
    } else {
      Give(1, ProductOp{batches, k, n, m, !ta, false}, {In(0), dy_});
    }
    GiveBias(n);
  }

  void Back(ConvOp op) {
    op.has_bias = false;
    GiveBias(op.out_channels);
    op.pass = ConvOp::kWeights;
    Give(1, op, {dy_, In(0)});
    op.pass = ConvOp::kData;
    Give(0, op, {dy_, In(1)});
  }

  void Back(const MaxPoolOp& op) { Give(0, Reversed(op), {dy_, In(0), y_, current_.outputs[1]}); }
  void Back(const AveragePoolOp& op) { Give(0, Reversed(op), {dy_}); }
  void Back(const NormalizeOp& op) { Give(0, Reversed(op), {dy_, In(0)}); }
  void Back(const SoftmaxOp& op) { Give(0, Reversed(op), {dy_, y_}); }
  void Back(const DropoutOp& op) { Give(0, op, {dy_}); }

  // In that order, one id's rows can be added up with no atomics.
  void Back(const GatherOp& op) {
    const int order = graph_.AddBuffer({.kind = Graph::Buffer::kFromHost, .size = 2 * op.count});
    graph_.id_instructions.push_back({SortIdsOp{op.count}, {In(1)}, order, graph_.node});
    Give(0, Reversed(op), {dy_, In(1), order});
  }

  void Back(const UnaryOp& op) {
    Give(0, Reversed(op), {dy_, op.function.SlopeUsesOutput() ? y_ : In(0)});
  }

  void Back(const BatchNormOp& op) {
    const int sums = graph_.EmitChannelSums(dy_, In(0), op);
    const int first = graph_.Emit(Reversed(op), {dy_, In(0), In(1), sums, In(2)},
                                  {op.channels, op.channels, SizeOf(0)});
    Give(2, first);
    Give(3, first + 1);
    Give(0, first + 2);
  }

  void Back(const BinaryOp& op) {
    using enum Arithmetic;
    const Sizes dense = StridesInOrder(op.shape, RowMajor(op.shape.size()));
    const auto combine = [&](Arithmetic arithmetic, int a, int b, const Sizes& b_strides) {
      return graph_.Emit(BinaryOp{arithmetic, op.shape, dense, b_strides}, {a, b},
                         {ElementCount(op.shape)});
    };
    const auto give = [&](size_t input, int full, float sign) {
      const Sizes& strides = input == 0 ? op.a_strides : op.b_strides;
      if (Wants(input)) Give(input, graph_.EmitSum(full, op.shape, Zeros(strides), sign));
    };
    if (op.arithmetic == kAdd || op.arithmetic == kSub) {
      give(0, dy_, 1);
      give(1, dy_, op.arithmetic == kAdd ? 1 : -1);
    } else if (op.arithmetic == kMul) {
      if (Wants(1)) give(1, combine(kMul, dy_, In(0), op.a_strides), 1);
      if (Wants(0)) give(0, combine(kMul, dy_, In(1), op.b_strides), 1);
    } else {
      const int quotient = combine(kDiv, dy_, In(1), op.b_strides);
      give(0, quotient, 1);
      if (Wants(1)) give(1, combine(kMul, quotient, y_, dense), -1);
    }
  }

  void Back(const SumOp& op) {
    const auto [outer, size, inner] = op.axis;
    CopyOp spread{{outer, size, inner}, {inner, 0, 1}, 0, outer * inner, false, op.scale};
    MergeAxes(spread.shape, {&spread.strides});
    Give(0, spread, {dy_});
  }

  // A copy that repeats elements is a pure broadcast.
  void Back(CopyOp op) {
    if (std::count(op.strides.begin(), op.strides.end(), 0) > 0) {
      return Give(0, graph_.EmitSum(dy_, op.shape, Zeros(op.strides), op.scale));
    }
    op.scatter = true;
    Give(0, op, {dy_});
  }

  void Back(const ConcatOp& op) {
    const int64_t total = std::accumulate(op.widths.begin(), op.widths.end(), int64_t{0});
    int64_t offset = 0;
    for (size_t i = 0; i < op.widths.size(); offset += op.widths[i++]) {
      Give(i, CopyOp{{op.outer, op.widths[i]}, {total, 1}, offset, op.outer * total}, {dy_});
    }
  }

  // Their outputs get no gradient.
  void Back(const ChannelSumsOp&) {}
  void Back(const LossOp&) {}

  Graph& graph_;
  // By buffer of the forward pass.
  std::vector<int> gradients_;
  Graph::Instruction current_;
  // Its first output, and that one's gradient.
  int y_ = 0;
  int dy_ = 0;
};

}  // namespace

void AddGradients(Graph& graph, int output_gradient) { Differentiator(graph).Run(output_gradient); }

}  // namespace gradwire
