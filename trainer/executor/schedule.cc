#include "trainer/executor/schedule.h"

#include <algorithm>
#include <numeric>

namespace gradwire {
namespace {

using Place = Schedule::Place;

class Scheduler {
 public:
  Scheduler(const Graph& graph, Backend& backend)
      : graph_(graph), backend_(backend), storage_(graph.values.size()), owner_(storage_.size()) {
    std::iota(owner_.begin(), owner_.end(), 0);
    for (int i = 0; i < graph.input_count; ++i) storage_[i].value = {Place::kInput, size_t(i)};
    for (size_t i = 0; i < size_t(graph.parameter_count); ++i) {
      storage_[graph.input_count + i] = {{Place::kParameter, i}, {Place::kParameterGradient, i}};
    }
  }

  absl::StatusOr<Schedule> Make() {
    for (const Graph::Node& node : graph_.nodes) {
      GW_RETURN_IF_ERROR(
          Annotate(AddForward(node), "node '" + graph_.values[node.output].name + "'"));
    }
    for (size_t i = nodes_.size(); i-- > 0;) AddBackward(*nodes_[i], schedule_.steps[i]);
    schedule_.output = StorageOf(graph_.output).value;
    schedule_.output_gradient = StorageOf(graph_.output).gradient;
    schedule_.scratch = Reserve(scratch_size_);
    return std::move(schedule_);
  }

 private:
  struct Storage {
    Place value;
    Place gradient;
    Layout layout = Layout::kPlain;
    bool read = false;
    bool has_gradient = false;
  };

  Storage& StorageOf(int value) { return storage_[owner_[value]]; }
  size_t SizeOf(int value) const { return ElementCount(graph_.values[value].shape); }

  Place Reserve(size_t count) {
    return {Place::kArena,
            std::exchange(schedule_.arena_size, schedule_.arena_size + AlignedCount(count))};
  }

  absl::Status AddForward(const Graph::Node& node) {
    const int x = node.inputs[0];
    const Layout layout = StorageOf(x).layout;
    if (std::holds_alternative<FlattenOp>(node.op) && layout == Layout::kPlain) {
      owner_[node.output] = owner_[x];
      return absl::OkStatus();
    }
    Schedule::Step step;
    GW_ASSIGN_OR_RETURN(step.kernel,
                        backend_.Prepare({node.op, layout, graph_.values[x].needs_gradient}));
    const Kernel::Needs needs = step.kernel->needs();
    scratch_size_ = std::max(scratch_size_, needs.scratch);
    step.saved = Reserve(needs.saved);
    for (const int input : node.inputs) {
      step.inputs.push_back(StorageOf(input).value);
      // The first reader going forward is the last going backward.
      if (!std::exchange(StorageOf(input).read, true) && graph_.IsParameter(input)) {
        step.finished_parameters.push_back(input - graph_.input_count);
      }
    }
    Storage& output = StorageOf(node.output);
    output.layout = needs.output_layout;
    step.output = output.value = Reserve(SizeOf(node.output));
    if (graph_.values[node.output].needs_gradient) {
      step.output_gradient = output.gradient = Reserve(SizeOf(node.output));
    }
    nodes_.push_back(&node);
    schedule_.steps.push_back(std::move(step));
    return absl::OkStatus();
  }

  void AddBackward(const Graph::Node& node, Schedule::Step& step) {
    for (const int input : node.inputs) {
      Storage& storage = StorageOf(input);
      Place place = storage.gradient;
      if (place.region != Place::kNowhere && std::exchange(storage.has_gradient, true)) {
        place = Reserve(SizeOf(input));
        step.accumulations.push_back({storage.gradient, place, SizeOf(input)});
      }
      step.input_gradients.push_back(place);
    }
  }

  const Graph& graph_;
  Backend& backend_;
  std::vector<Storage> storage_;
  // The value whose storage each value uses: itself, unless it is only another shape for it.
  std::vector<int> owner_;
  // One for each step.
  std::vector<const Graph::Node*> nodes_;
  size_t scratch_size_ = 0;
  Schedule schedule_;
};

}  // namespace

absl::StatusOr<Schedule> MakeSchedule(const Graph& graph, Backend& backend) {
  return Scheduler(graph, backend).Make();
}

}  // namespace gradwire
