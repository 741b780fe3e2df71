#include "trainer/job/batch_loader.h"

namespace gradwire {

absl::Status BatchLoader::Begin(size_t slices, int64_t rows) {
  Settle();
  loaded_ = {};
  for (std::vector<Batch>& part : batches_) {
    std::erase_if(part, [rows](const Batch& batch) { return batch.capacity < rows; });
    while (part.size() < slices) {
      GW_ASSIGN_OR_RETURN(part.emplace_back(), setup_.executor.NewBatch(rows));
    }
  }
  return absl::OkStatus();
}

void BatchLoader::Prefetch() {
  GW_CHECK(!loaded_.valid());
  const auto done = std::make_shared<std::promise<absl::StatusOr<Batches>>>();
  loaded_ = done->get_future();
  thread_.Schedule([this, done] { done->set_value(Load()); });
}

absl::StatusOr<Batches> BatchLoader::Load() {
  const Batches room = absl::MakeSpan(batches_[count_++ % 2]);
  GW_ASSIGN_OR_RETURN(const size_t used, setup_.choose(room));
  for (Batch& batch : room.first(used)) GW_RETURN_IF_ERROR(Fill(batch));
  return room.first(used);
}

absl::Status BatchLoader::Fill(Batch& batch) {
  batch.preloaded = batch.read_ahead = false;
  std::vector<void*> inputs;
  inputs.reserve(batch.inputs.size());
  for (const Floats& input : batch.inputs) inputs.push_back(input.get());
  SampleWriter writer(setup_.spec, std::move(inputs), batch.labels.get(),
                      absl::MakeSpan(batch.lists));
  batch.weights.clear();
  for (size_t i = 0; i < batch.rows.size(); ++i) {
    constexpr size_t kRun = 32;
    if (i % kRun == 0) setup_.data.Prefetch(absl::MakeConstSpan(batch.rows).subspan(i, kRun));
    if (const absl::Status status = writer.Read(setup_.data, batch.rows[i], i); !status.ok()) {
      return Annotate(status, absl::StrCat("row ", batch.rows[i]));
    }
    if (setup_.spec.weighted) batch.weights.push_back(writer.last_weight());
  }
  GW_RETURN_IF_ERROR(preparer_.Prepare(batch));
  if (!setup_.read_ahead) return absl::OkStatus();
  return ReadAhead(setup_.executor.program(), setup_.read_ahead, batch);
}

absl::StatusOr<Batches> BatchLoader::Next() {
  return loaded_.valid() ? std::exchange(loaded_, {}).get() : Load();
}

Batches BatchLoader::Peek() const {
  const bool ready =
      loaded_.valid() && loaded_.wait_for(std::chrono::seconds(0)) == std::future_status::ready;
  return ready ? loaded_.get().value_or(Batches()) : Batches();
}

}  // namespace gradwire
