#include "trainer/job/unseen_ids.h"

#include <cmath>

namespace gradwire {

// A field goes by the first table that looks its ids up as they are.
UnseenIds::UnseenIds(const Workload& workload) {
  std::map<std::string, const SavedTable*> tables;
  for (const v1::Node& node : workload.program.nodes()) {
    const auto table = workload.tables.find(node.lookup().table());
    if (table != workload.tables.end()) tables.emplace(node.inputs(0), &table->second);
  }
  for (size_t i = 0; i < workload.spec.inputs.size(); ++i) {
    const SampleSpec::Input& input = workload.spec.inputs[i];
    if (tables.contains(input.name)) fields_.push_back({&input, i, tables[input.name]});
  }
}

void UnseenIds::Add(const Batch& batch) {
  for (Field& field : fields_) {
    const absl::Span<const uint64_t> ids =
        field.input->list ? batch.lists[field.index].ids
                          : absl::MakeConstSpan(
                                reinterpret_cast<const uint64_t*>(batch.inputs[field.index].get()),
                                batch.step.rows * field.input->size());
    field.ids += ids.size();
    for (const uint64_t id : ids) field.unseen += !HasSavedRow(*field.table, id);
  }
}

std::vector<std::pair<std::string, float>> UnseenIds::Shares() const {
  std::vector<std::pair<std::string, float>> shares;
  shares.reserve(fields_.size());
  for (const Field& field : fields_)
    shares.emplace_back(field.input->name, field.ids > 0 ? 1.0 * field.unseen / field.ids : NAN);
  return shares;
}

}  // namespace gradwire
