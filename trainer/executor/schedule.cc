#include "trainer/executor/schedule.h"

#include <algorithm>

namespace gradwire {
namespace {

using Buffer = Graph::Buffer;

// A piece of the arena that is in use from one instruction to another, both included.
struct Lease {
  size_t size = 0;
  size_t first = 0;
  size_t last = 0;
  size_t offset = 0;
};

// Largest first, each into the lowest gap that is free for its whole time. Returns the size.
size_t Place(std::vector<Lease>& leases) {
  std::vector<Lease*> waiting, placed;
  for (Lease& lease : leases) {
    if (lease.size > 0) waiting.push_back(&lease);
  }
  std::stable_sort(waiting.begin(), waiting.end(),
                   [](const Lease* a, const Lease* b) { return a->size > b->size; });
  size_t total = 0;
  for (Lease* lease : waiting) {
    for (const Lease* other : placed) {
      if (other->last < lease->first || other->first > lease->last) continue;
      if (lease->offset + lease->size <= other->offset) break;
      lease->offset = std::max(lease->offset, other->offset + other->size);
    }
    const auto after = std::partition_point(placed.begin(), placed.end(), [&](const Lease* other) {
      return other->offset <= lease->offset;
    });
    placed.insert(after, lease);
    total = std::max(total, lease->offset + lease->size);
  }
  return total;
}

// The last instruction that touches each buffer.
std::vector<size_t> LastUses(const Graph& graph) {
  std::vector<size_t> last(graph.buffers.size());
  for (size_t i = 0; i < graph.instructions.size(); ++i) {
    for (const int buffer : graph.instructions[i].inputs) last[buffer] = i;
    for (const int buffer : graph.instructions[i].outputs) last[buffer] = i;
  }
  // The host reads these between the two passes.
  for (const int buffer : {graph.output, graph.losses}) {
    if (buffer != Graph::kNone) last[buffer] = std::max(last[buffer], graph.forward_count);
  }
  // And these after them.
  for (const Graph::Lookup& lookup : graph.lookups) {
    if (lookup.gradient != Graph::kNone) last[lookup.gradient] = graph.instructions.size();
  }
  return last;
}

// An input whose place an instruction's output can take, which saves memory traffic.
int Overwritable(const Graph& graph, size_t index, size_t output,
                 const std::vector<size_t>& last_uses) {
  const Graph::Instruction& instruction = graph.instructions[index];
  const Buffer& written = graph.buffers[instruction.outputs[output]];
  for (size_t i = 0; i < instruction.inputs.size(); ++i) {
    const int input = instruction.inputs[i];
    const Buffer& read = graph.buffers[input];
    if (MayOverwrite(instruction.op, output, i) && read.kind == Buffer::kTemporary &&
        last_uses[input] == index && read.count == written.count && read.type == written.type) {
      return input;
    }
  }
  return Graph::kNone;
}

void LayOut(Schedule& schedule, const std::vector<size_t>& last_uses) {
  const Graph& graph = schedule.graph;
  // Each step's scratch memory, then the buffers.
  std::vector<Lease> leases;
  leases.reserve(schedule.steps.size() + graph.buffers.size());
  for (size_t i = 0; i < schedule.steps.size(); ++i) {
    leases.push_back({AlignedCount(schedule.steps[i].kernel->needs().scratch), i, i});
  }
  std::vector<size_t> lease_of(graph.buffers.size());
  for (size_t i = 0; i < graph.instructions.size(); ++i) {
    const std::vector<int>& outputs = graph.instructions[i].outputs;
    for (size_t place = 0; place < outputs.size(); ++place) {
      const int output = outputs[place];
      if (graph.buffers[output].kind != Buffer::kTemporary || graph.buffers[output].count == 0)
        continue;
      const int input = Overwritable(graph, i, place, last_uses);
      lease_of[output] = input == Graph::kNone ? leases.size() : lease_of[input];
      if (input == Graph::kNone)
        leases.push_back({AlignedCount(graph.buffers[output].floats()), i});
      leases[lease_of[output]].last = last_uses[output];
    }
  }
  schedule.arena_size = Place(leases);
  for (size_t i = 0; i < schedule.steps.size(); ++i) schedule.steps[i].scratch = leases[i].offset;
  for (const size_t lease : lease_of) {
    schedule.offsets.push_back(lease < leases.size() ? leases[lease].offset : 0);
  }
}

void MarkFinished(Schedule& schedule, const std::vector<size_t>& last_uses) {
  const Graph& graph = schedule.graph;
  for (size_t buffer = 0; buffer < graph.buffers.size(); ++buffer) {
    if (graph.buffers[buffer].kind != Buffer::kParameter) continue;
    const int parameter = graph.buffers[buffer].index, given = graph.contributions[parameter];
    if (given == Graph::kNone) continue;
    const size_t last = std::max({last_uses[buffer], last_uses[given], graph.forward_count - 1});
    schedule.steps[std::min(last, schedule.steps.size() - 1)].finished_parameters.push_back(
        parameter);
  }
}

}  // namespace

absl::StatusOr<Schedule> MakeSchedule(Graph graph, Backend& backend) {
  Schedule schedule{std::move(graph)};
  for (const Graph::Instruction& instruction : schedule.graph.instructions) {
    absl::StatusOr<std::unique_ptr<Kernel>> kernel =
        backend.Prepare(instruction.op, schedule.graph.SignatureOf(instruction));
    if (!kernel.ok()) return Annotate(kernel.status(), "node '" + instruction.node + "'");
    if (std::holds_alternative<MaxPoolOp>(instruction.op) && instruction.outputs.size() == 2) {
      schedule.graph.buffers[instruction.outputs[1]].count = (*kernel)->needs().saved;
    }
    schedule.steps.push_back({*std::move(kernel), schedule.graph.SignatureOf(instruction)});
  }
  const std::vector<size_t> last_uses = LastUses(schedule.graph);
  LayOut(schedule, last_uses);
  MarkFinished(schedule, last_uses);
  return schedule;
}

}  // namespace gradwire
