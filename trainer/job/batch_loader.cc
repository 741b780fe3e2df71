#include "trainer/job/batch_loader.h"

namespace gradwire {

absl::StatusOr<std::unique_ptr<BatchLoader>> BatchLoader::Start(Executor& executor,
                                                                const SampleSpec& spec,
                                                                const DataSource& data,
                                                                int64_t count, Choose choose) {
  std::unique_ptr<BatchLoader> loader(new BatchLoader(spec, data, count, std::move(choose)));
  for (Batch& batch : loader->batches_) {
    GW_ASSIGN_OR_RETURN(batch, executor.NewBatch());
  }
  loader->BeginLoading();
  return loader;
}

void BatchLoader::BeginLoading() {
  if (next_ == count_) return;
  const auto done = std::make_shared<std::promise<absl::Status>>();
  loaded_ = done->get_future();
  thread_.Schedule([this, done, index = next_] { done->set_value(Load(index)); });
}

absl::Status BatchLoader::Load(int64_t index) {
  Batch& batch = batches_[index % 2];
  choose_(index, batch);
  std::vector<void*> inputs;
  inputs.reserve(batch.inputs.size());
  for (const Floats& input : batch.inputs) inputs.push_back(input.get());
  SampleWriter writer(spec_, std::move(inputs), batch.labels.get());
  for (size_t i = 0; i < batch.rows.size(); ++i) {
    if (const absl::Status status = writer.Read(data_, batch.rows[i], i); !status.ok()) {
      return Annotate(status, absl::StrCat("row ", batch.rows[i]));
    }
  }
  return absl::OkStatus();
}

absl::StatusOr<const Batch*> BatchLoader::Next() {
  GW_CHECK(loaded_.valid());
  GW_RETURN_IF_ERROR(loaded_.get());
  const Batch* batch = &batches_[next_++ % 2];
  BeginLoading();
  return batch;
}

}  // namespace gradwire
