#pragma once

#include <map>

#include "common/checkpoint/folder.h"
#include "pserver/core/effects.h"
#include "pserver/storage/partition.h"

namespace gradwire::pserver {

// Hashes each snapshot of a partition, and writes it as that partition's file of a checkpoint if it
// is asked to. It takes one snapshot at a time and a few megabytes to a task, and answers the
// requests about them.
class CheckpointWriter {
 public:
  struct Destination {
    std::optional<CheckpointFolder> folder;
    uint32_t replica = 0;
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
  bool IsToWrite(const wire::Snapshot& snapshot) const {
    return snapshot.has_writer() && snapshot.writer() == destination_.replica;
  }
  void Begin(const wire::Snapshot& snapshot);
  // `file` may be null. The tasks fill in `result`.
  void WriteNextBatch(const std::shared_ptr<PageWriter>& file,
                      const std::shared_ptr<wire::Response>& result);
  void End(const absl::Status& status, wire::Response result = {});

  Partition& partition_;
  const Destination destination_;
  Outbox& outbox_;
  // The open requests, by trainer and id.
  std::map<std::pair<uint32_t, uint64_t>, wire::Request> waiting_;
  // The steps of the last snapshot, whether it has a file, and its pages until they are all read.
  std::optional<uint64_t> steps_;
  bool writes_ = false;
  PageSource pages_;
  // How the last few snapshots have ended, by their steps.
  std::map<uint64_t, wire::Response> results_;
};

}  // namespace gradwire::pserver
