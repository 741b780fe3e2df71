#include "trainer/executor/id_preparer.h"

#include <algorithm>

#include "trainer/ops/compile.h"

namespace gradwire {
namespace {

const void* DataOf(const Graph::Buffer& buffer, const Batch& batch) {
  if (buffer.kind == Graph::Buffer::kInput) return batch.inputs[buffer.index].get();
  return buffer.words.data();
}

absl::Span<const uint64_t> IdsOf(const Graph& graph, const Graph::Lookup& lookup,
                                 const Batch& batch) {
  const Graph::Buffer& buffer = graph.buffers[lookup.ids];
  if (lookup.list) return batch.lists[buffer.index].ids;
  return {static_cast<const uint64_t*>(DataOf(buffer, batch)), size_t(buffer.count)};
}

void KeepWhatLookupsNeed(Graph& graph) {
  std::vector<bool> needed(graph.buffers.size());
  for (const Graph::Lookup& lookup : graph.lookups) needed[lookup.ids] = true;
  KeepIdInstructionsFor(graph, needed);
  graph.instructions = {};
}

}  // namespace

absl::Status IdPreparer::ComputeIds(Graph& graph, const Batch& batch) {
  std::vector<const void*> inputs;
  for (const Graph::IdInstruction& instruction : graph.id_instructions) {
    inputs.clear();
    for (const int input : instruction.inputs)
      inputs.push_back(DataOf(graph.buffers[input], batch));
    Graph::Buffer& output = graph.buffers[instruction.output];
    output.words.resize(output.count);
    if (const auto error = RunIdOp(instruction.op, inputs, output.words.data())) {
      return batch.Explain(*error, instruction.node);
    }
  }
  return absl::OkStatus();
}

absl::Status IdPreparer::Prepare(Batch& batch) {
  if (program_.tables().empty() || batch.step.rows == 0) return absl::OkStatus();
  if (!graphs_.contains(batch.step.rows)) {
    GW_ASSIGN_OR_RETURN(Graph compiled, Compile(program_, {batch.step.rows}));
    KeepWhatLookupsNeed(compiled);
    graphs_[batch.step.rows] = std::move(compiled);
  }
  Graph& graph = graphs_[batch.step.rows];
  GW_RETURN_IF_ERROR(ComputeIds(graph, batch));
  const std::vector<Graph::Lookup>& lookups = graph.lookups;
  batch.tables.resize(program_.tables_size());
  batch.positions.resize(lookups.size());
  for (Batch::TableIds& table : batch.tables) table.distinct.Clear();
  for (size_t i = 0; i < lookups.size(); ++i) {
    const absl::Span<const uint64_t> ids = IdsOf(graph, lookups[i], batch);
    IdSet& distinct = batch.tables[lookups[i].table].distinct;
    if (distinct.ids().size() + ids.size() > INT32_MAX)
      return Exhausted("a batch has over 2^31 ids");
    batch.positions[i].resize(ids.size());
    distinct.Add(ids, batch.positions[i].data());
  }
  for (size_t i = 0; i < batch.tables.size(); ++i) {
    Batch::TableIds& table = batch.tables[i];
    table.distinct.SortByBucket();
    const bool counted = program_.tables(i).limits().admit_after() > 1;
    table.sightings.assign(counted ? table.distinct.ids().size() : 0, 0);
  }
  for (size_t i = 0; i < lookups.size(); ++i) {
    Batch::TableIds& table = batch.tables[lookups[i].table];
    table.distinct.Renumber(absl::MakeSpan(batch.positions[i]));
    // Ids that are pooled in two ways have still occurred only once.
    const auto same = [&](const Graph::Lookup& other) {
      return other.table == lookups[i].table && other.ids == lookups[i].ids;
    };
    if (table.sightings.empty() || std::any_of(lookups.begin(), lookups.begin() + i, same))
      continue;
    for (const uint32_t position : batch.positions[i]) ++table.sightings[position];
  }
  return absl::OkStatus();
}

}  // namespace gradwire
