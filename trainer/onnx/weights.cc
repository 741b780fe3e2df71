#include "trainer/onnx/weights.h"

#include <algorithm>

#include "absl/strings/match.h"
#include "absl/strings/strip.h"
#include "common/base/machine.h"

namespace gradwire::onnx_io {
namespace {

using onnx::NodeProto;

class Recovery {
 public:
  Recovery(onnx::GraphProto& graph, const TorchSignature& signature,
           std::list<Initializer>& initializers)
      : graph_(graph), signature_(signature), initializers_(initializers) {
    for (Initializer& initializer : initializers)
      by_name_[initializer.tensor.name()] = &initializer;
  }

  absl::Status Run() {
    if (signature_.empty()) {
      SeparateIdentities();
    } else {
      SeparateNormalizations();
      RestoreBiases();
    }
    RestoreTransposedWeights();
    if (free_floats_ >= 0) return absl::OkStatus();
    return Exhausted("the copies of its tensors do not fit in memory");
  }

 private:
  Initializer* Find(const std::string& name) const {
    const auto found = by_name_.find(name);
    return found == by_name_.end() ? nullptr : found->second;
  }

  void Add(const v1::Constant& tensor, const std::string& name) {
    if (Find(name) != nullptr || (free_floats_ -= tensor.floats_size()) < 0) return;
    by_name_[name] = &initializers_.emplace_back(Initializer{tensor});
    by_name_[name]->tensor.set_name(name);
  }

  // Fresh scales and biases are all equal, and so get merged. The node's source names the real
  // ones.
  void SeparateNormalizations() {
    for (NodeProto& node : *graph_.mutable_node()) {
      if (!absl::EndsWith(node.op_type(), "Normalization")) continue;
      const Names named = signature_.TensorsIn(node);
      for (int i = 1; named.size() + 1 == size_t(node.input_size()) && i < node.input_size(); ++i) {
        if (const Initializer* merged = Find(node.input(i))) {
          Add(merged->tensor, named[i - 1]);
          node.set_input(i, named[i - 1]);
        }
      }
    }
  }

  void RestoreBiases() {
    for (NodeProto& node : *graph_.mutable_node()) {
      if ((node.op_type() != "Gemm" && node.op_type() != "Conv") || node.input_size() != 2)
        continue;
      const Initializer* weight = Find(node.input(1));
      const std::string bias = Sibling(node.input(1), "weight", "bias");
      if (weight == nullptr || weight->tensor.shape().empty() || weight->tensor.floats().empty() ||
          !signature_.parameters.contains(bias) ||
          (Find(bias) != nullptr && !restored_.contains(bias))) {
        continue;
      }
      v1::Constant zeros;
      zeros.add_shape(weight->tensor.shape(0));
      zeros.mutable_floats()->Resize(zeros.shape(0), 0);
      Add(zeros, bias);
      restored_.insert(bias);
      node.add_input(bias);
    }
  }

  // The older exporter replaces a tensor that equals another with an Identity of that one.
  void SeparateIdentities() {
    auto& nodes = *graph_.mutable_node();
    const auto separate = [&](const NodeProto& node) {
      if (node.op_type() != "Identity" || node.input_size() != 1 || node.output_size() != 1 ||
          Find(node.input(0)) == nullptr || absl::StartsWith(node.output(0), "/")) {
        return false;
      }
      Add(Find(node.input(0))->tensor, node.output(0));
      return true;
    };
    nodes.erase(std::remove_if(nodes.begin(), nodes.end(), separate), nodes.end());
  }

  // The weight of the linear layer that became this MatMul, or nothing.
  std::string WeightBehind(const NodeProto& product) const {
    if (const auto folded = signature_.folded_from.find(product.input(1));
        folded != signature_.folded_from.end()) {
      // Any other call has done more to its operand than to transpose it.
      const Names named = signature_.TensorsIn(product);
      const bool linear = TorchCall::Of(product).target == "aten.linear.default" &&
                          !named.empty() && absl::EndsWith(named[0], "weight");
      const std::string& source = folded->second[0];
      return linear && folded->second.size() == 1 && absl::EndsWith(source, "weight") ? source : "";
    }
    if (!absl::StartsWith(product.input(1), "onnx::MatMul")) return "";
    for (const NodeProto& add : graph_.node()) {
      if (add.op_type() == "Add" && add.input_size() == 2 && add.input(1) == product.output(0)) {
        return Sibling(add.input(0), "bias", "weight");
      }
    }
    return "";
  }

  // The older exporter leaves no other trace of a tie.
  std::optional<std::string> TiedTo(const v1::Constant& weight, const Initializer& folded) const {
    const auto same = [](const auto& a, const auto& b) {
      return std::equal(a.begin(), a.end(), b.begin(), b.end());
    };
    for (const Initializer& other : initializers_) {
      if (&other != &folded && same(other.tensor.shape(), weight.shape()) &&
          same(other.tensor.floats(), weight.floats()) && !IsOneValue(weight) &&
          IsTable(other.tensor.name())) {
        return other.tensor.name();
      }
    }
    return {};
  }

  bool IsTable(const std::string& name) const {
    return std::any_of(graph_.node().begin(), graph_.node().end(), [&](const NodeProto& node) {
      return node.op_type() == "Gather" && !node.input().empty() && node.input(0) == name;
    });
  }

  void RestoreTransposedWeights() {
    google::protobuf::RepeatedPtrField<NodeProto> nodes;
    for (const NodeProto& node : graph_.node()) {
      const bool product =
          node.op_type() == "MatMul" && node.input_size() == 2 && node.output_size() == 1;
      const Initializer* folded = product ? Find(node.input(1)) : nullptr;
      std::string name = folded == nullptr ? "" : WeightBehind(node);
      if (!name.empty() && folded->tensor.shape_size() == 2 && !folded->tensor.floats().empty()) {
        v1::Constant weight = folded->tensor;
        const int64_t rows = weight.shape(0), columns = weight.shape(1);
        weight.mutable_shape()->SwapElements(0, 1);
        for (int64_t i = 0; i < rows * columns; ++i) {
          weight.set_floats(i % columns * rows + i / columns, folded->tensor.floats(i));
        }
        if (signature_.empty()) name = TiedTo(weight, *folded).value_or(name);
        Add(weight, name);
        by_name_.erase(node.input(1));
        initializers_.remove_if([&](const Initializer& other) { return &other == folded; });
        NodeProto& transpose = *nodes.Add();
        transpose.set_op_type("Transpose");
        transpose.add_input(name);
        transpose.add_output(node.input(1));
      }
      *nodes.Add() = node;
    }
    graph_.mutable_node()->Swap(&nodes);
  }

  onnx::GraphProto& graph_;
  const TorchSignature& signature_;
  std::list<Initializer>& initializers_;
  std::map<std::string, Initializer*> by_name_;
  std::set<std::string> restored_;
  // A small file may ask for any number of copies of a tensor.
  int64_t free_floats_ = UsableMemoryBytes() / 4 / sizeof(float);
};

}  // namespace

absl::Status RecoverWeights(onnx::GraphProto& graph, const TorchSignature& signature,
                            std::list<Initializer>& initializers) {
  return Recovery(graph, signature, initializers).Run();
}

std::string Sibling(absl::string_view name, absl::string_view from, absl::string_view to) {
  return absl::ConsumeSuffix(&name, from) ? absl::StrCat(name, to) : "";
}

bool IsOneValue(const v1::Constant& tensor) {
  const auto& floats = tensor.floats();
  return std::adjacent_find(floats.begin(), floats.end(), std::not_equal_to()) == floats.end();
}

}  // namespace gradwire::onnx_io
