#include "pserver/core/checkpoint_writer.h"

#include "common/checkpoint/page_batch.h"

namespace gradwire::pserver {
namespace {

constexpr size_t kResultsKept = 8, kMostWaiting = 8;

}  // namespace

absl::Status CheckpointWriter::HandleRequest(uint32_t trainer, const wire::Request& request) {
  const size_t open =
      std::distance(waiting_.lower_bound({trainer, 0}), waiting_.lower_bound({trainer + 1, 0}));
  if (open >= kMostWaiting) return Invalid("it has too many requests open");
  waiting_[{trainer, request.id()}] = request;
  Serve();
  return absl::OkStatus();
}

void CheckpointWriter::Forget(uint32_t trainer) {
  waiting_.erase(waiting_.lower_bound({trainer, 0}), waiting_.lower_bound({trainer + 1, 0}));
}

void CheckpointWriter::Serve() {
  for (auto next = waiting_.begin(); next != waiting_.end();) {
    const wire::Request& request = next->second;
    const bool is_new = request.has_snapshot() && steps_ < request.snapshot();
    const bool awaits = request.has_await_written();
    if (pages_ && (is_new || (awaits && steps_ == request.await_written()))) {
      ++next;
      continue;
    }
    if (is_new) Begin(request.snapshot());
    const auto result = awaits ? results_.find(request.await_written()) : results_.end();
    outbox_.Respond(next->first.first, request.id(),
                    result == results_.end() ? wire::Response() : result->second);
    next = waiting_.erase(next);
  }
}

void CheckpointWriter::Begin(uint64_t steps) {
  steps_ = steps;
  absl::StatusOr<PageSource> pages = partition_.Snapshot();
  if (!pages.ok()) return End(pages.status());
  pages_ = *std::move(pages);
  WriteNextBatch(destination_.folder.NewShardFile({steps, destination_.generation},
                                                  destination_.partition, destination_.writer_id));
}

void CheckpointWriter::WriteNextBatch(const std::shared_ptr<PageWriter>& file) {
  absl::StatusOr<PageBatch> batch = PageBatch::Read(pages_);
  if (!batch.ok()) return End(batch.status());
  const bool last = batch->last;
  const auto summary = std::make_shared<v1::CheckpointFile>();
  const auto write = [file, summary, batch = *std::move(batch)] {
    for (const Page& page : batch.pages) GW_RETURN_IF_ERROR(file->Append(page));
    if (!batch.last) return absl::OkStatus();
    GW_ASSIGN_OR_RETURN(*summary, file->Close());
    return absl::OkStatus();
  };
  const auto done = [this, file, summary, last](const absl::Status& result) {
    !result.ok() ? End(result) : last ? End(*summary) : WriteNextBatch(file);
    Serve();
  };
  outbox_.tasks.push_back({"checkpoint", true, write, done});
}

void CheckpointWriter::End(const absl::StatusOr<v1::CheckpointFile>& file) {
  wire::Response& result = results_[steps_.value_or(0)];
  if (file.ok()) *result.mutable_file() = *file;
  result.set_result(file.ok() ? wire::Response::RESULT_DONE : wire::Response::RESULT_FAILED);
  result.set_error(std::string(file.status().message()));
  if (results_.size() > kResultsKept) results_.erase(results_.begin());
  pages_ = nullptr;
}

}  // namespace gradwire::pserver
