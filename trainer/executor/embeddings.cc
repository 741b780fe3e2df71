#include "trainer/executor/embeddings.h"

namespace gradwire {
namespace {

// `memory(table)` is the Scratch for its rows.
template <typename Memory>
absl::Status ReadInto(const v1::Program& program, const Batch& batch, bool training,
                      const ReadRows& read, Memory memory) {
  std::vector<RowQuery> queries;
  for (uint32_t i = 0; i < batch.tables.size(); ++i) {
    const absl::Span<const uint64_t> ids = batch.tables[i].distinct.ids();
    GW_RETURN_IF_ERROR(memory(i).Resize(ids.size() * program.tables(i).width()));
    queries.push_back({i, ids, memory(i).data()});
  }
  return queries.empty() ? absl::OkStatus() : read(queries, training);
}

}  // namespace

absl::Status ReadAhead(const v1::Program& program, const ReadRows& read, Batch& batch) {
  batch.read_ahead = batch.step.rows > 0;
  if (!batch.read_ahead) return absl::OkStatus();
  return ReadInto(program, batch, true, read,
                  [&](int i) -> Scratch& { return batch.tables[i].values; });
}

absl::Status Embeddings::Read(const Graph& graph, const Batch& batch, bool training,
                              const ReadRows& read) {
  GW_CHECK(batch.positions.size() == graph.lookups.size());
  graph_ = &graph;
  batch_ = &batch;
  for (size_t i = 0; i < tables_.size(); ++i) {
    const size_t size = batch.tables[i].distinct.ids().size() * program_.tables(i).width();
    GW_RETURN_IF_ERROR(tables_[i].gradients.Resize(training ? size : 0));
    tables_[i].has_gradients = false;
  }
  if (batch.read_ahead) return absl::OkStatus();
  return ReadInto(program_, batch, training, read,
                  [&](int i) -> Scratch& { return tables_[i].values; });
}

const float* Embeddings::ValuesOf(int table) const {
  return (batch_->read_ahead ? batch_->tables[table].values : tables_[table].values).data();
}

Bags Embeddings::BagsOf(size_t index) const {
  const Graph::Lookup& lookup = graph_->lookups[index];
  Bags bags{size_t(program_.tables(lookup.table).width()), batch_->positions[index]};
  if (!lookup.list) return bags;
  const IdLists& lists = batch_->lists[graph_->buffers[lookup.ids].index];
  bags.ends = lists.ends;
  bags.weights = lists.weights;
  bags.pooling = lookup.pooling;
  return bags;
}

void Embeddings::Pool(size_t lookup, float* output) const {
  PoolRows(BagsOf(lookup), ValuesOf(graph_->lookups[lookup].table), output);
}

void Embeddings::AddGradient(size_t lookup, const float* gradient) {
  Table& table = tables_[graph_->lookups[lookup].table];
  if (!std::exchange(table.has_gradients, true)) {
    std::fill_n(table.gradients.data(), table.gradients.span().size(), 0.0f);
  }
  AddRowGradients(BagsOf(lookup), ValuesOf(graph_->lookups[lookup].table), gradient,
                  table.gradients.data());
}

std::vector<Rows> Embeddings::Gradients() const {
  std::vector<Rows> all;
  for (uint32_t i = 0; i < tables_.size(); ++i) {
    if (!tables_[i].has_gradients) continue;
    const Batch::TableIds& ids = batch_->tables[i];
    all.push_back({i, ids.distinct.ids(), tables_[i].gradients.span(), ids.sightings});
  }
  return all;
}

}  // namespace gradwire
