#pragma once

#include <map>

#include "common/checkpoint/folder.h"
#include "pserver/core/shard.h"

namespace gradwire::pserver {

// Writes a shard's snapshots, one at a time and a few megabytes to a task, and answers the
// questions about them.
class Saver {
 public:
  // `shard` must outlive it.
  Saver(Shard& shard, CheckpointFolder folder, const ServerOptions& options, uint64_t generation)
      : shard_(shard),
        folder_(std::move(folder)),
        file_(absl::StrCat("shard-", options.place().pserver)),
        writer_id_(options.boot_id),
        generation_(generation) {}

  // A `snapshot` or an `await_written`.
  absl::Status Ask(uint32_t trainer, const v1::Question& question);
  // What it has asked gets no answer.
  void Forget(uint32_t trainer);
  void TaskDone(const Task& task);

  Shard::Output TakeOutput() { return std::exchange(output_, {}); }

 private:
  struct Writing {
    PageSource pages;
    std::shared_ptr<PageWriter> writer;
    // Set by the last task.
    std::shared_ptr<v1::CheckpointFile> file;
  };

  // Answers what can be, which may begin a snapshot.
  void Serve();
  void WriteMore(Writing& writing);
  void End(const absl::Status& status, const v1::CheckpointFile* file);

  Shard& shard_;
  const CheckpointFolder folder_;
  const std::string file_;
  const uint64_t writer_id_;
  const uint64_t generation_;
  // By trainer and ticket.
  std::map<std::pair<uint32_t, uint64_t>, v1::Question> waiting_;
  // Of the last snapshot.
  std::optional<uint64_t> step_;
  std::optional<Writing> writing_;
  // By step, of the last few.
  std::map<uint64_t, v1::Answer> results_;
  Shard::Output output_;
};

}  // namespace gradwire::pserver
