#pragma once

#include "common/checkpoint/page_batch.h"
#include "pserver/core/admission.h"
#include "pserver/core/effects.h"
#include "pserver/storage/partition.h"

namespace gradwire::pserver {

// Fills a new partition from the origin of its view: its own part of a checkpoint, or another
// replica of it. None of that state passes through a trainer.
class PartitionLoader {
 public:
  // Begins at once. The request has passed CheckOpenView, and `job` is trainer 0's Join.
  // `partition` and `outbox` must outlive it.
  PartitionLoader(Partition& partition, const wire::OpenView& request, const wire::Join& job,
                  const ServerOptions& options, absl::Time now, Outbox& outbox);

  // The events of the stream to the peer.
  void Fetched(absl::Time now, const Frame& frame);
  void FetchEnded(const absl::Status& status);
  // Gives up on a peer that has been silent for longer than `patience`.
  void Tick(absl::Time now, absl::Duration patience);

  // The response to the OpenView, once the loading has ended.
  const std::optional<wire::Response>& result() const { return result_; }

 private:
  void ReadCheckpoint(const CheckpointFolder& folder, CheckpointName name);
  void ReadNextBatch(const std::shared_ptr<PageSource>& pages);
  // Returns whether more pages are to come.
  bool Store(const absl::StatusOr<PageBatch>& batch);
  void End(wire::Response::Result result, absl::string_view error = "");

  Partition& partition_;
  Outbox& outbox_;
  // With a peer: its name for errors, the last request to it, and when that was made.
  std::string peer_;
  wire::TrainerMessage fetch_;
  absl::Time asked_at_;
  std::optional<wire::Response> result_;
};

}  // namespace gradwire::pserver
