#include "trainer/job/batch_loader.h"

namespace gradwire {

absl::StatusOr<std::unique_ptr<BatchLoader>> BatchLoader::Create(Executor& executor,
                                                                 const SampleSpec& spec,
                                                                 const DataSource& data,
                                                                 Choose choose,
                                                                 ReadRows read_ahead) {
  std::unique_ptr<BatchLoader> loader(
      new BatchLoader(executor.program(), spec, data, std::move(choose), std::move(read_ahead)));
  for (Batch& batch : loader->batches_) {
    GW_ASSIGN_OR_RETURN(batch, executor.NewBatch());
  }
  return loader;
}

void BatchLoader::Prefetch() {
  GW_CHECK(!loaded_.valid());
  const auto done = std::make_shared<std::promise<absl::StatusOr<Batch*>>>();
  loaded_ = done->get_future();
  thread_.Schedule([this, done] { done->set_value(Load()); });
}

absl::StatusOr<Batch*> BatchLoader::Load() {
  Batch& batch = batches_[count_++ % 2];
  GW_ASSIGN_OR_RETURN(const bool any, choose_(batch));
  if (!any) return nullptr;
  batch.preloaded = false;
  std::vector<void*> inputs;
  inputs.reserve(batch.inputs.size());
  for (const Floats& input : batch.inputs) inputs.push_back(input.get());
  SampleWriter writer(spec_, std::move(inputs), batch.labels.get(), absl::MakeSpan(batch.lists));
  for (size_t i = 0; i < batch.rows.size(); ++i) {
    if (const absl::Status status = writer.Read(data_, batch.rows[i], i); !status.ok()) {
      return Annotate(status, absl::StrCat("row ", batch.rows[i]));
    }
  }
  GW_RETURN_IF_ERROR(preparer_.Prepare(batch));
  if (read_ahead_) GW_RETURN_IF_ERROR(ReadAhead(program_, read_ahead_, batch));
  return &batch;
}

absl::StatusOr<const Batch*> BatchLoader::Next() {
  return loaded_.valid() ? std::exchange(loaded_, {}).get() : Load();
}

Batch* BatchLoader::Peek() const {
  const bool ready =
      loaded_.valid() && loaded_.wait_for(std::chrono::seconds(0)) == std::future_status::ready;
  return ready ? loaded_.get().value_or(nullptr) : nullptr;
}

}  // namespace gradwire
