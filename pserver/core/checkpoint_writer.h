#pragma once

#include <map>

#include "pserver/core/effects.h"
#include "pserver/storage/snapshot_sink.h"

namespace gradwire::pserver {

// Gives each snapshot of a partition to a SnapshotSink. It takes one snapshot at a time and a
// batch of pages to a task, and answers the requests about them.
class CheckpointWriter {
 public:
  // `partition` and `outbox` must outlive it.
  CheckpointWriter(Partition& partition, const SnapshotSink::Destination& destination,
                   Outbox& outbox)
      : partition_(partition), destination_(destination), outbox_(outbox) {}

  // Takes a `snapshot` or an `await_written`.
  absl::Status HandleRequest(uint32_t trainer, const wire::Request& request);
  // Drops the trainer's open requests with no response.
  void Forget(uint32_t trainer);

 private:
  // Answers the requests that can be answered now, which may begin a snapshot.
  void Serve();
  // Whether a request asks for something that no snapshot so far gives.
  bool IsNew(const wire::Snapshot& snapshot) const;
  void Begin(const wire::Snapshot& snapshot);
  void WriteNextBatch(const std::shared_ptr<SnapshotSink>& sink);
  void End(const absl::StatusOr<wire::Response>& ended);

  Partition& partition_;
  const SnapshotSink::Destination destination_;
  Outbox& outbox_;
  // The open requests, by trainer and id.
  std::map<std::pair<uint32_t, uint64_t>, wire::Request> waiting_;
  // The steps of the last snapshot, whether one of those steps was for a file and one for the hash
  // alone, and its pages until they are all read.
  std::optional<uint64_t> steps_;
  bool writes_ = false;
  bool hashes_ = false;
  PageSource pages_;
  // How the last few snapshots have ended, by their steps.
  std::map<uint64_t, wire::Response> results_;
};

}  // namespace gradwire::pserver
