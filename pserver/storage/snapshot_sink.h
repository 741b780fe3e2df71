#pragma once

#include "common/checkpoint/folder.h"
#include "proto/internal/pserver.pb.h"
#include "pserver/storage/partition.h"

namespace gradwire {

// Steps wait while a snapshot's pages are read, so a batch ends with the page that reaches this.
inline constexpr size_t kSnapshotBatchBytes = 512 << 10;

// Takes the pages of a partition's snapshot. It hashes them if they are the whole state, and writes
// them if they are for a checkpoint. It is for one thread at a time, which may be any.
class SnapshotSink {
 public:
  struct Destination {
    // Null if the job has no checkpoints.
    const CheckpointFolder* folder = nullptr;
    uint32_t replica = 0;
    uint32_t partition = 0;
    uint64_t generation = 0;
    // Tells this process from any other that may write the same file.
    uint64_t writer_id = 0;

    bool IsToWrite(const wire::Snapshot& request) const {
      return request.has_writer() && request.writer() == replica;
    }
  };

  // Takes the snapshot that the request asks for, and returns its pages. Call it first, on the
  // partition's thread.
  absl::StatusOr<PageSource> Begin(Partition& partition, const wire::Snapshot& request,
                                   const Destination& destination);
  absl::Status Add(Page page);
  // Returns the response to an await_written, once the file is durable.
  absl::StatusOr<wire::Response> Close();

 private:
  std::unique_ptr<PageWriter> file_;
  wire::Response result_;
};

}  // namespace gradwire
