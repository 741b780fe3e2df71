#include "trainer/onnx/torch_training.h"

#include <algorithm>

#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "common/base/report.h"

namespace gradwire::onnx_io {
namespace {

using onnx::NodeProto;

template <typename... Parts>
absl::Status Lost(const Parts&... parts) {
  return Invalid("the exporter ", parts..., ", so the file would not train as the module does; ",
                 kExportAdvice);
}

// "fc" for "fc.weight".
std::string ModuleOf(const std::string& tensor) {
  return tensor.substr(0, std::max<int64_t>(0, tensor.rfind('.')));
}

class Losses {
 public:
  Losses(const onnx::GraphProto& graph, const TorchSignature& signature,
         const std::list<Initializer>& initializers)
      : graph_(graph), signature_(signature) {
    for (const Initializer& each : initializers) tensors_[each.tensor.name()] = &each.tensor;
  }

  absl::Status Check() const {
    for (const std::string& name : signature_.updated_buffers) {
      if (absl::EndsWith(name, "running_mean") && !tensors_.contains(name))
        return Lost("optimized away the batch normalization of ", Printable(name));
    }
    for (const auto& [name, sources] : signature_.folded_from) {
      for (const std::string& source : sources) {
        if (tensors_.contains(name) && signature_.parameters.contains(source))
          return Lost("folded the parameter ", Printable(source), " into ", Printable(name));
      }
    }
    Names missing;
    for (const std::string& name : signature_.parameters) {
      if (!tensors_.contains(name)) missing.push_back(name);
    }
    if (const std::string merged = MergedTensor(); !merged.empty() && !missing.empty())
      return Lost("merged ", Printable(merged), " with equal tensors among ", ListSome(missing));
    const std::set<std::string> removed = RemovedCalls();
    for (const std::string& call : removed) {
      if (absl::StartsWith(call, "detach")) return Lost("optimized away a call of detach()");
    }
    // Otherwise whatever is missing is unused. The optimizer leaves no Constant node.
    const bool optimized =
        !removed.empty() && std::ranges::count(graph_.node(), "Constant", &NodeProto::op_type) == 0;
    const std::set<std::string> tied = TiedTensors();
    std::erase_if(missing, [&](const std::string& name) { return tied.contains(name); });
    if (optimized && !missing.empty()) return Lost("optimized away ", ListSome(missing));
    return absl::OkStatus();
  }

 private:
  // A tensor that several nodes read may be tied, or stand for several of the module's. It does if
  // it is one repeated value, or a reader's source names a tensor that is gone.
  std::string MergedTensor() const {
    std::map<std::string, int> readers;
    for (const NodeProto& node : graph_.node()) {
      for (const std::string& input : node.input()) ++readers[input];
    }
    for (const NodeProto& node : graph_.node()) {
      const bool renamed = std::ranges::any_of(
          signature_.TensorsIn(node), [&](auto& name) { return !tensors_.contains(name); });
      for (const std::string& input : node.input()) {
        if (!signature_.parameters.contains(input) || !tensors_.contains(input) ||
            readers[input] < 2) {
          continue;
        }
        if (renamed || IsOneValue(*tensors_.at(input))) return input;
      }
    }
    return "";
  }

  // The results that some call uses, and that no node or initializer gives any more.
  std::set<std::string> RemovedCalls() const {
    std::set<std::string> used = signature_.outputs, given = signature_.inputs;
    for (const NodeProto& node : graph_.node()) {
      const TorchCall call = TorchCall::Of(node);
      given.insert(call.result);
      for (const std::string& word : call.arguments) {
        if (word[0] == '%') used.insert(word.substr(1));
      }
    }
    std::erase_if(used, [&](const std::string& name) {
      return given.contains(name) || tensors_.contains(name) || signature_.targets.contains(name) ||
             absl::StartsWith(name, "getitem");
    });
    return used;
  }

  // A module that reads another's weight in place of its own is tied to that one.
  std::set<std::string> TiedTensors() const {
    std::set<std::string> tied;
    for (const NodeProto& node : graph_.node()) {
      const Names modules = TorchCall::Of(node).modules;
      // The last is the call's own name.
      if (modules.size() < 2) continue;
      for (const std::string& name : signature_.TensorsIn(node)) {
        if (const std::string owner = ModuleOf(name); owner != modules[modules.size() - 2])
          tied.insert(modules[modules.size() - 2] + name.substr(owner.size()));
      }
    }
    return tied;
  }

  const onnx::GraphProto& graph_;
  const TorchSignature& signature_;
  std::map<std::string, const v1::Constant*> tensors_;
};

}  // namespace

absl::Status CheckNothingIsLost(const onnx::GraphProto& graph, const TorchSignature& signature,
                                const std::list<Initializer>& initializers) {
  GW_RETURN_IF_ERROR(Losses(graph, signature, initializers).Check());
  for (const auto& [tensor, role] : initializers) {
    if (tensor.floats().empty() || role == v1::Parameter::STATISTIC ||
        !signature.updated_buffers.contains(tensor.name())) {
      continue;
    }
    return Invalid("the module changes its buffer ", Printable(tensor.name()),
                   " as it runs, which ",
                   "an ONNX file cannot hold; train it in a script, with "
                   "gradwire.torch.DistributedOptimizer");
  }
  return absl::OkStatus();
}

absl::Status RestoreDetaches(onnx::GraphProto& graph) {
  google::protobuf::RepeatedPtrField<NodeProto> nodes;
  for (const NodeProto& original : graph.node()) {
    NodeProto& node = *nodes.Add() = original;
    const TorchCall call = TorchCall::Of(node);
    v1::Node detach;
    detach.mutable_detach();
    if (node.op_type() == "Identity" && absl::StartsWith(call.target, "aten.detach")) {
      *detach.mutable_inputs() = node.input();
      SetTrainingNode(detach, node);
    }
    // Its arguments are the weight, the ids, padding_idx and scale_grad_by_freq.
    if (node.op_type() != "Gather" || call.target != "aten.embedding.default") continue;
    if (call.arguments.size() > 3 && call.arguments[3] == "True")
      return Invalid("an embedding has scale_grad_by_freq, which is not supported");
    int64_t padding = -1;
    if (call.arguments.size() < 3 || !absl::SimpleAtoi(call.arguments[2], &padding) ||
        padding < 0 || node.input_size() != 2 || node.output_size() != 1) {
      continue;
    }
    NodeProto& identity = *nodes.Add();
    identity.set_op_type("Identity");
    identity.add_output(node.output(0));
    node.set_output(0, node.output(0) + ":padded");
    identity.add_input(node.output(0));
    detach.add_inputs(node.output(0));
    detach.add_inputs(node.input(1));
    detach.mutable_detach()->set_padding_id(padding);
    SetTrainingNode(detach, identity);
  }
  graph.mutable_node()->Swap(&nodes);
  return absl::OkStatus();
}

}  // namespace gradwire::onnx_io
