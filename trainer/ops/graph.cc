#include "trainer/ops/graph.h"

#include <algorithm>
#include <map>

#include "trainer/ops/initializer.h"
#include "trainer/ops/shape_rules.h"

namespace gradwire {
namespace {

class Resolver {
 public:
  absl::StatusOr<Graph> Resolve(const v1::Program& program, int64_t batch) {
    graph_.input_count = program.inputs_size();
    graph_.parameter_count = program.parameters_size();
    if (program.inputs().empty()) return Invalid("the program has no inputs");
    for (const v1::Input& input : program.inputs()) {
      Shape shape = {batch};
      shape.insert(shape.end(), input.shape().begin(), input.shape().end());
      GW_RETURN_IF_ERROR(Annotate(Define({input.name(), shape}), "input '" + input.name() + "'"));
    }
    for (const v1::Parameter& parameter : program.parameters()) {
      GW_RETURN_IF_ERROR(Annotate(AddParameter(parameter), "parameter '" + parameter.name() + "'"));
    }
    for (const v1::Node& node : program.nodes()) {
      GW_RETURN_IF_ERROR(Annotate(AddNode(node), "node '" + node.output() + "'"));
    }
    GW_RETURN_IF_ERROR(Annotate(SetOutput(program.output()), "output"));
    DropUnusedNodes();
    return std::move(graph_);
  }

 private:
  absl::Status Define(Graph::Value value) {
    if (value.name.empty()) return Invalid("it has no name");
    GW_RETURN_IF_ERROR(ValidateShape(value.shape));
    if (!indices_.emplace(value.name, graph_.values.size()).second) {
      return Invalid("the name is used twice");
    }
    graph_.values.push_back(std::move(value));
    return absl::OkStatus();
  }

  absl::StatusOr<int> Find(const std::string& name) const {
    const auto found = indices_.find(name);
    if (found != indices_.end()) return found->second;
    return Invalid("'", name, "' is no input, parameter or earlier node");
  }

  absl::Status AddParameter(const v1::Parameter& parameter) {
    if (parameter.name() == "__metadata__") return Invalid("safetensors reserves the name");
    GW_RETURN_IF_ERROR(
        Define({parameter.name(), {parameter.shape().begin(), parameter.shape().end()}, true}));
    return ValidateInitializer(parameter, ElementCount(graph_.values.back().shape));
  }

  absl::Status AddNode(const v1::Node& proto) {
    Graph::Node node{.output = static_cast<int>(graph_.values.size())};
    std::vector<Shape> shapes;
    bool needs_gradient = false;
    for (const std::string& name : proto.inputs()) {
      GW_ASSIGN_OR_RETURN(const int input, Find(name));
      // Anything else would mix a batch's samples, and so depend on how trainers split it.
      if (graph_.IsParameter(input) == node.inputs.empty()) {
        return Invalid("'", name,
                       "' is out of place: the first input is data, and the others are parameters");
      }
      node.inputs.push_back(input);
      shapes.push_back(graph_.values[input].shape);
      needs_gradient |= graph_.values[input].needs_gradient;
    }
    GW_ASSIGN_OR_RETURN(const ResolvedOp resolved, ResolveOp(proto, shapes));
    node.op = resolved.op;
    graph_.nodes.push_back(std::move(node));
    return Define({proto.output(), resolved.output, needs_gradient});
  }

  absl::Status SetOutput(const std::string& name) {
    if (name.empty()) return Invalid("the program names none");
    GW_ASSIGN_OR_RETURN(graph_.output, Find(name));
    const Graph::Value& output = graph_.values[graph_.output];
    if (graph_.IsParameter(graph_.output) || output.shape.size() != 2) {
      return Invalid("'", name, "' must have the shape [batch, classes]");
    }
    if (!output.needs_gradient) return Invalid("'", name, "' depends on no parameter");
    return absl::OkStatus();
  }

  void DropUnusedNodes() {
    std::vector<bool> used(graph_.values.size());
    used[graph_.output] = true;
    for (auto node = graph_.nodes.rbegin(); node != graph_.nodes.rend(); ++node) {
      for (const int input : node->inputs) used[input] = used[input] || used[node->output];
    }
    std::erase_if(graph_.nodes, [&](const Graph::Node& node) { return !used[node.output]; });
  }

  Graph graph_;
  std::map<std::string, int> indices_;
};

}  // namespace

absl::StatusOr<Graph> ResolveGraph(const v1::Program& program, int64_t batch) {
  return Resolver().Resolve(program, batch);
}

}  // namespace gradwire
