#include "trainer/executor/embeddings.h"

namespace gradwire {

absl::Status Embeddings::Read(const Graph& graph, const Batch& batch, bool training,
                              const ReadRows& read) {
  GW_CHECK(batch.positions.size() == graph.lookups.size());
  graph_ = &graph;
  batch_ = &batch;
  std::vector<RowQuery> queries;
  for (uint32_t i = 0; i < tables_.size(); ++i) {
    const absl::Span<const uint64_t> ids = batch.tables[i].distinct.ids();
    const size_t size = ids.size() * program_.tables(i).width();
    GW_RETURN_IF_ERROR(tables_[i].values.Resize(size));
    GW_RETURN_IF_ERROR(tables_[i].gradients.Resize(training ? size : 0));
    tables_[i].has_gradients = false;
    queries.push_back({i, ids, tables_[i].values.data()});
  }
  return queries.empty() ? absl::OkStatus() : read(queries, training);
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
  PoolRows(BagsOf(lookup), tables_[graph_->lookups[lookup].table].values.data(), output);
}

void Embeddings::AddGradient(size_t lookup, const float* gradient) {
  Table& table = tables_[graph_->lookups[lookup].table];
  if (!std::exchange(table.has_gradients, true)) {
    std::fill_n(table.gradients.data(), table.gradients.span().size(), 0.0f);
  }
  AddRowGradients(BagsOf(lookup), table.values.data(), gradient, table.gradients.data());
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
