// Each instruction's gradient rule, as further instructions.

#include "trainer/ops/gradients.h"

#include <algorithm>
#include <map>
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

// By buffer: whether it depends on the samples, as weights and what is made of them do not.
std::vector<bool> Activations(const Graph& graph) {
  std::vector<bool> marked(graph.buffers.size());
  for (size_t i = 0; i < marked.size(); ++i) {
    const Graph::Buffer::Kind kind = graph.buffers[i].kind;
    marked[i] = kind == Graph::Buffer::kInput || kind == Graph::Buffer::kFromHost;
  }
  for (const Graph::Instruction& instruction : graph.instructions) {
    const bool any = std::any_of(instruction.inputs.begin(), instruction.inputs.end(),
                                 [&](int input) { return marked[input]; });
    for (const int output : instruction.outputs) marked[output] = any;
  }
  return marked;
}

class Differentiator {
 public:
  explicit Differentiator(Graph& graph)
      : graph_(graph),
        absent_(graph.Absent()),
        terms_(graph.buffers.size()),
        activations_(Activations(graph)) {}

  void Run(int output_gradient) {
    terms_[graph_.output] = {output_gradient};
    for (size_t i = graph_.instructions.size(); i-- > 0;) {
      current_ = graph_.instructions[i];
      y_ = current_.outputs[0];
      if (!graph_.buffers[y_].needs_gradient || (terms_[y_].empty() && !norms_.contains(y_)))
        continue;
      graph_.node = current_.node;
      // An AffineOp's gradient adds up two terms as it reads them.
      if (!std::holds_alternative<AffineOp>(current_.op)) dy_ = GradientOf(y_);
      std::visit([&](const auto& op) { Back(op); }, current_.op);
    }
    for (Graph::Lookup& lookup : graph_.lookups) lookup.gradient = GradientOf(lookup.output);
    for (size_t i = 0; i < terms_.size(); ++i) {
      const Graph::Buffer& buffer = graph_.buffers[i];
      if (buffer.kind == Graph::Buffer::kParameter && buffer.needs_gradient) {
        const int parameter = buffer.index;
        graph_.contributions[parameter] = GradientOf(i);
      }
    }
  }

 private:
  // The gradient of a batch normalization's z, in the parts that its readers have left for it. The
  // fields are named as in batch_norm_ops.h.
  struct NormGradient {
    int x, g, sums, gate, dpooled, x_sums;
    bool relu = false;
  };

  int In(size_t input) const { return current_.inputs[input]; }
  int64_t SizeOf(size_t input) const { return graph_.buffers[In(input)].count; }
  bool Wants(size_t input) const {
    return input < current_.inputs.size() && graph_.buffers[In(input)].needs_gradient;
  }

  // Adds up the terms that a buffer's gradient has so far.
  int GradientOf(int buffer) {
    std::vector<int>& terms = terms_[buffer];
    if (terms.size() == 2) {
      const int64_t size = graph_.buffers[buffer].count;
      terms = {graph_.Emit(BinaryOp{Arithmetic::kAdd, {size}, {1}, {1}}, terms, {size})};
    }
    return terms.empty() ? Graph::kNone : terms[0];
  }

  // An activation's last two terms are left apart until they are needed. A weight's are added at
  // once, so that its gradient can leave early.
  void AddTerm(int buffer, int term) {
    GradientOf(buffer);
    terms_[buffer].push_back(term);
    if (activations_[buffer]) return;
    graph_.buffers[term].keeps_float32 = true;
    GradientOf(buffer);
  }

  void Give(size_t input, int gradient) {
    if (Wants(input)) AddTerm(In(input), gradient);
  }

  // The gradient of `input` is what this instruction gives.
  void Give(size_t input, Op op, std::vector<int> inputs) {
    if (Wants(input)) Give(input, graph_.Emit(std::move(op), std::move(inputs), {SizeOf(input)}));
  }

  void GiveBias(int64_t width) {
    if (!Wants(2)) return;
    Give(2, graph_.EmitSum(dy_, {graph_.buffers[y_].count / width, width}, {true, false}));
  }

  template <typename T>
  static T Reversed(T op) {
    op.backward = true;
    return op;
  }

  // Takes dy back through an activation that has been fused into the instruction.
  void BackThrough(Function activation) {
    const int64_t count = graph_.buffers[y_].count;
    dy_ = graph_.Emit(UnaryOp{activation, count, true}, {dy_, y_}, {count});
  }

  void Back(const ProductOp& op) {
    const auto [batches, m, n, k, ta, tb, has_bias, activation] = op;
    if (activation) BackThrough(*activation);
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
    const int order = graph_.AddBuffer(
        {.kind = Graph::Buffer::kFromHost, .count = op.count, .type = DType::kInt64});
    graph_.id_instructions.push_back({SortIdsOp{op.count}, {In(1)}, order, graph_.node});
    Give(0, Reversed(op), {dy_, In(1), order});
  }

  void Back(const UnaryOp& op) {
    Give(0, Reversed(op), {dy_, op.function.SlopeUsesOutput() ? y_ : In(0)});
  }

  NormGradient& NormOf(int lines) {
    return norms_
        .try_emplace(lines, NormGradient{absent_, absent_, absent_, absent_, absent_, absent_})
        .first->second;
  }

  void Back(const AffineOp& op) {
    const int x = In(0), lines = In(1), gate = In(2);
    const std::vector<int> terms = terms_[y_];
    // After a plain ReLU, g is not stored: x tells again where z is positive.
    const bool plain = terms.size() == 1 && SizeOf(2) == 0 && SizeOf(3) == 0;
    const bool stores = !plain && (op.relu || terms.size() == 2);
    const int sums =
        graph_.Emit(AffineGradientOp{op.images},
                    {terms[0], terms.size() == 2 ? terms[1] : absent_, x,
                     op.relu && !plain ? y_ : absent_, op.relu && plain ? lines : absent_},
                    {Contents(op.images.samples * 2 * op.images.channels, DType::kFloat64),
                     stores ? op.images.count() : 0});
    NormGradient& norm = NormOf(lines);
    norm = {
        x, stores ? sums + 1 : terms[0], sums, gate, norm.dpooled, norm.x_sums, op.relu && plain};
    Give(2, NormalizedSumsOp{op.images, true}, {sums, lines});
    Give(3, norm.g);
  }

  void Back(const NormalizedSumsOp&) {
    NormOf(In(1)).dpooled = dy_;
    NormOf(In(1)).x_sums = In(0);
  }

  void Back(BatchNormOp op) {
    const NormGradient norm = NormOf(y_);
    const int64_t channels = op.images.channels;
    int sums = norm.sums;
    if (op.global || graph_.buffers[norm.gate].count > 0) {
      sums = graph_.EmitChannelTotals(op, {sums, norm.gate, norm.dpooled, norm.x_sums});
      op.groups = 1;
    }
    const int first = graph_.Emit(Reversed(op), {sums, current_.outputs[3], In(1)},
                                  {channels, channels, 2 * channels});
    Give(1, first);
    Give(2, first + 1);
    if (!graph_.buffers[norm.x].needs_gradient) return;
    AddTerm(norm.x, graph_.Emit(NormGradientOp{op.images, norm.relu},
                                {norm.g, norm.x, y_, first + 2, norm.gate, norm.dpooled},
                                {op.images.count()}));
  }

  void Back(const BinaryOp& op) {
    using enum Arithmetic;
    if (op.relu) BackThrough({Function::kRelu});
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
  void Back(const ChannelTotalsOp&) {}
  void Back(const AffineGradientOp&) {}
  void Back(const NormGradientOp&) {}
  void Back(const RoundOp&) {}
  void Back(const LossOp&) {}

  Graph& graph_;
  const int absent_;
  // By buffer of the forward pass: up to two buffers whose sum is its gradient so far.
  std::vector<std::vector<int>> terms_;
  const std::vector<bool> activations_;
  // By the buffer that holds the normalization's lines.
  std::map<int, NormGradient> norms_;
  Graph::Instruction current_;
  // Its first output, and that one's gradient.
  int y_ = 0;
  int dy_ = 0;
};

}  // namespace

void AddGradients(Graph& graph, int output_gradient) { Differentiator(graph).Run(output_gradient); }

}  // namespace gradwire
