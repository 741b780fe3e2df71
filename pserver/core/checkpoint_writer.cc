#include "pserver/core/checkpoint_writer.h"

#include "common/checkpoint/page_batch.h"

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
    const bool is_new = request.has_snapshot() && IsNew(request.snapshot());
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

bool CheckpointWriter::IsNew(const wire::Snapshot& snapshot) const {
  if (steps_ != snapshot.steps()) return steps_ < snapshot.steps();
  // If the replica that was to write has died, the lead asks another for the same steps.
  if (snapshot.has_writer()) return destination_.IsToWrite(snapshot) && !writes_;
  // An increment gives no hash.
  const auto result = results_.find(snapshot.steps());
  return !hashes_ && (result == results_.end() || !result->second.has_state_hash());
}

void CheckpointWriter::Begin(const wire::Snapshot& snapshot) {
  if (std::exchange(steps_, snapshot.steps()) != snapshot.steps()) writes_ = hashes_ = false;
  writes_ |= destination_.IsToWrite(snapshot);
  hashes_ |= !snapshot.has_writer();
  const auto sink = std::make_shared<SnapshotSink>();
  absl::StatusOr<PageSource> pages = sink->Begin(partition_, snapshot, destination_);
  if (!pages.ok()) return End(pages.status());
  pages_ = *std::move(pages);
  WriteNextBatch(sink);
}

void CheckpointWriter::WriteNextBatch(const std::shared_ptr<SnapshotSink>& sink) {
  absl::StatusOr<PageBatch> batch = PageBatch::Read(pages_, kSnapshotBatchBytes);
  if (!batch.ok()) return End(batch.status());
  const bool last = batch->last;
  const auto result = std::make_shared<wire::Response>();
  auto write = [sink, result, batch = *std::move(batch)]() mutable {
    for (Page& page : batch.pages) GW_RETURN_IF_ERROR(sink->Add(std::move(page)));
    if (!batch.last) return absl::OkStatus();
    GW_ASSIGN_OR_RETURN(*result, sink->Close());
    return absl::OkStatus();
  };
  const auto done = [this, sink, result, last](const absl::Status& status) {
    !status.ok() ? End(status) : last ? End(*result) : WriteNextBatch(sink);
    Serve();
  };
  outbox_.tasks.push_back({"checkpoint", Task::kCheckpointFile, std::move(write), done});
}

void CheckpointWriter::End(const absl::StatusOr<wire::Response>& ended) {
  wire::Response& result = results_[steps_.value_or(0)];
  if (!ended.ok()) {
    result.set_result(wire::Response::RESULT_FAILED);
    result.set_error(std::string(ended.status().message()));
  } else if (result.has_file() && !ended->has_file()) {
    result.set_state_hash(ended->state_hash());
  } else {
    result = *ended;
  }
  if (results_.size() > kResultsKept) results_.erase(results_.begin());
  pages_ = nullptr;
}

}  // namespace gradwire::pserver
