#pragma once

#include <map>

#include "common/checkpoint/folder.h"
#include "pserver/core/effects.h"
#include "pserver/storage/partition.h"

namespace gradwire::pserver {

// Writes a partition's file of each checkpoint, one at a time and a few megabytes to a task, and
// answers the requests about them.
class CheckpointWriter {
 public:
  struct Destination {
    CheckpointFolder folder;
    uint32_t partition = 0;
    uint64_t generation = 0;
    // Tells this process from any other that may write the same file.
    uint64_t writer_id = 0;
  };

  // `partition` and `outbox` must outlive it.
  CheckpointWriter(Partition& partition, Destination destination, Outbox& outbox)
      : partition_(partition), destination_(std::move(destination)), outbox_(outbox) {}

  // Takes a `snapshot` or an `await_written`.
  absl::Status HandleRequest(uint32_t trainer, const wire::Request& request);
  // Drops the trainer's open requests with no response.
  void Forget(uint32_t trainer);

 private:
  // Answers the requests that can be answered now, which may begin a snapshot.
  void Serve();
  void Begin(uint64_t steps);
  void WriteNextBatch(const std::shared_ptr<PageWriter>& file);
  void End(const absl::StatusOr<v1::CheckpointFile>& file);

  Partition& partition_;
  const Destination destination_;
  Outbox& outbox_;
  // The open requests, by trainer and id.
  std::map<std::pair<uint32_t, uint64_t>, wire::Request> waiting_;
  // The steps of the last snapshot, and its pages for as long as it is being written.
  std::optional<uint64_t> steps_;
  PageSource pages_;
  // How the last few snapshots have ended, by their steps.
  std::map<uint64_t, wire::Response> results_;
};

}  // namespace gradwire::pserver
