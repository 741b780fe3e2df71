#include "pserver/core/checkpoint_writer.h"

#include "common/checkpoint/page_batch.h"
#include "common/checkpoint/state_hash.h"

namespace gradwire::pserver {
namespace {

constexpr size_t kResultsKept = 8, kMostWaiting = 8;

}  // namespace

absl::Status CheckpointWriter::HandleRequest(uint32_t trainer, const wire::Request& request) {
  if (request.snapshot().has_writer() && !destination_.folder)
    return Invalid("the job has no checkpoints");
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
    const wire::Snapshot& snapshot = request.snapshot();
    // If the replica that was to write has died, the lead asks another for the same steps.
    const bool is_new =
        request.has_snapshot() && (steps_ < snapshot.steps() ||
                                   (steps_ == snapshot.steps() && IsToWrite(snapshot) && !writes_));
    const bool awaits = request.has_await_written();
    if (pages_ && (is_new || (awaits && steps_ == request.await_written()))) {
      ++next;
      continue;
    }
    if (is_new) Begin(snapshot);
    const auto result = awaits ? results_.find(request.await_written()) : results_.end();
    outbox_.Respond(next->first.first, request.id(),
                    result == results_.end() ? wire::Response() : result->second);
    next = waiting_.erase(next);
  }
}

void CheckpointWriter::Begin(const wire::Snapshot& snapshot) {
  steps_ = snapshot.steps();
  writes_ = IsToWrite(snapshot);
  absl::StatusOr<PageSource> pages = partition_.Snapshot();
  if (!pages.ok()) return End(pages.status());
  pages_ = *std::move(pages);
  const auto& [folder, replica, partition, generation, writer_id] = destination_;
  std::shared_ptr<PageWriter> file;
  if (folder && writes_)
    file = folder->NewShardFile({snapshot.steps(), generation}, partition, writer_id);
  const auto result = std::make_shared<wire::Response>();
  result->set_state_hash(0);
  WriteNextBatch(file, result);
}

void CheckpointWriter::WriteNextBatch(const std::shared_ptr<PageWriter>& file,
                                      const std::shared_ptr<wire::Response>& result) {
  absl::StatusOr<PageBatch> batch = PageBatch::Read(pages_);
  if (!batch.ok()) return End(batch.status());
  const bool last = batch->last;
  const auto write = [file, result, batch = *std::move(batch)] {
    for (const Page& page : batch.pages) {
      result->set_state_hash(result->state_hash() + HashOfPage(page));
      if (file) GW_RETURN_IF_ERROR(file->Append(page));
    }
    if (!file || !batch.last) return absl::OkStatus();
    GW_ASSIGN_OR_RETURN(*result->mutable_file(), file->Close());
    return absl::OkStatus();
  };
  const auto done = [this, file, result, last](const absl::Status& status) {
    !status.ok() ? End(status) : last ? End(status, *result) : WriteNextBatch(file, result);
    Serve();
  };
  outbox_.tasks.push_back({"checkpoint", true, write, done});
}

void CheckpointWriter::End(const absl::Status& status, wire::Response result) {
  result.set_result(status.ok() ? wire::Response::RESULT_DONE : wire::Response::RESULT_FAILED);
  result.set_error(std::string(status.message()));
  results_[steps_.value_or(0)] = std::move(result);
  if (results_.size() > kResultsKept) results_.erase(results_.begin());
  pages_ = nullptr;
}

}  // namespace gradwire::pserver
