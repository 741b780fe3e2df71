#pragma once

#include <future>

#include "common/job/job_options.h"
#include "common/process/folder_lock.h"
#include "trainer/client/parameter_store.h"

namespace gradwire {

// Keeps other jobs out of the checkpoint folder for as long as the result lives. Only trainer 0 of
// a job that saves gets one.
absl::StatusOr<std::optional<FolderLock>> ClaimFolder(const JobOptions& options, uint32_t trainer,
                                                      const std::vector<std::string>& endpoints);
// Returns the program in the checkpoint that the job will go on from. It is empty if there is none,
// or only one that Origins will refuse.
absl::StatusOr<v1::Program> CheckpointedProgram(const JobOptions& options);
// Returns null if the job has neither folder. What the result has to say goes to standard error.
std::shared_ptr<Origins> NewOrigins(const JobOptions& options, v1::Manifest job,
                                    uint64_t last_step = UINT64_MAX);

// A trainer's part in the checkpoints of a store that has started. With no folder it does nothing.
class Checkpointer {
 public:
  // All must outlive it, and the store must have finished or been aborted before it ends.
  struct Parts {
    ParameterStore& store;
    const StoreContents& contents;
    const JobOptions& options;
    uint32_t trainer = 0;
    uint32_t trainers = 1;
  };
  explicit Checkpointer(const Parts& parts);

  // Takes the room that the job's checkpoints will need up to `last_step`, for as long as the
  // result lives. Tables are not counted, since their size is not known yet.
  absl::StatusOr<Descriptor> ReserveRoom(const v1::Hyperparameters& hyperparameters,
                                         uint64_t last_step) const;

  // The step of a checkpoint that is due once `steps` are done, and that this trainer has not
  // taken.
  std::optional<uint64_t> DueAt(uint64_t steps) const;
  // Between two steps, when `steps` are complete and no later one has been applied. In a sync job
  // only trainer 0's call does anything.
  absl::Status Take(uint64_t steps);
  // Keeps what a script needs in order to go on after `steps`.
  absl::Status SaveScript(uint64_t steps, absl::string_view state);
  // What a trainer saved in the checkpoint that this round began from.
  absl::StatusOr<std::optional<std::string>> LoadScript(uint32_t trainer) const;

  // Has trainer 0 publish what was taken last, in the background, once the pservers have written
  // it.
  absl::Status Publish();
  // The error of the last Publish, if that has ended or `wait` is set.
  absl::Status Check(bool wait = false);
  // Takes and publishes, and waits until that is durable.
  absl::Status Conclude(uint64_t steps);

  bool enabled() const { return folder_ != nullptr; }
  const CheckpointFolder* folder() const { return folder_; }

 private:
  // False if a pserver had no such snapshot.
  absl::StatusOr<bool> Write(uint64_t steps) const;

  const Parts parts_;
  const ParameterStore::Round round_;
  const CheckpointFolder* const folder_;
  const uint64_t writer_id_;
  // The steps of the last that was taken, or of the round's start.
  uint64_t taken_;
  std::optional<uint64_t> script_saved_;
  bool unpublished_ = false;
  // Of the last that is known to be in the folder.
  std::optional<uint64_t> published_;
  uint64_t publishing_steps_ = 0;
  std::future<absl::StatusOr<bool>> publishing_;
};

}  // namespace gradwire
