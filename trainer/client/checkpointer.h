#pragma once

#include "common/job/job_options.h"
#include "common/process/folder_lock.h"
#include "trainer/client/runtime.h"
#include "trainer/client/whole_state.h"

namespace gradwire {

// Keeps other jobs out of the checkpoint folder for as long as the result lives. Only trainer 0 of
// a job that saves gets one.
absl::StatusOr<std::optional<FolderLock>> ClaimFolder(const JobOptions& options, uint32_t trainer,
                                                      const std::vector<std::string>& endpoints);
// Returns the program in the checkpoint that the job will go on from. It is empty if there is none,
// or only one that the CheckpointSource will refuse.
absl::StatusOr<v1::Program> CheckpointedProgram(const JobOptions& options);

// A trainer's part in making checkpoints. The partitions write their own files; trainer 0 asks them
// to, adds what no partition has, and publishes the manifest. With no folder it does nothing.
class Checkpointer {
 public:
  // All must outlive it, and the store must have finished or been aborted before it ends.
  struct Setup {
    Runtime& runtime;
    ParameterStore& store;
    const StoreContents& contents;
    const wire::ClusterView& view;
    const JobOptions& options;
    uint32_t trainer = 0;
  };
  explicit Checkpointer(const Setup& setup);

  bool enabled() const { return folder_ != nullptr; }
  // The steps of the last checkpoint that was taken, or of the view's start.
  uint64_t taken() const { return taken_; }
  // The steps of the last checkpoint that is known to be durable.
  std::optional<uint64_t> published() const { return published_; }

  // Takes the room that the job's checkpoints will need up to `last_step`, for as long as the
  // result lives. Tables are not counted, since their size is not known yet.
  absl::StatusOr<Descriptor> ReserveRoom(const v1::Hyperparameters& hyperparameters,
                                         uint64_t last_step) const;

  // The steps of a checkpoint that is due once `steps` are done, and that this trainer has not
  // taken.
  std::optional<uint64_t> DueAt(uint64_t steps) const;
  // Has the partitions take a snapshot. Call it between two steps, when `steps` are complete and no
  // later one has been applied. In a sync job only trainer 0's call does anything.
  absl::Status Take(uint64_t steps);
  // Has trainer 0 publish what was taken last, in the background, once the partitions have written
  // it. An error is that of an earlier checkpoint.
  absl::Status Publish();
  // Takes and publishes the job's last checkpoint, and waits until that is durable.
  absl::Status Conclude(uint64_t steps);

  // Keeps what a script needs in order to go on after `steps`.
  absl::Status SaveScript(uint64_t steps, absl::string_view state);
  // What a trainer saved in the checkpoint that this view began from, which may be an earlier
  // job's.
  absl::StatusOr<std::optional<Payload>> LoadScript(uint32_t trainer) const;

 private:
  // Returns false if a partition had no such snapshot, since its replica has been replaced.
  absl::StatusOr<bool> Write(uint64_t steps) const;
  absl::Status AddScripts(v1::Manifest& manifest) const;
  // Returns the error of the last Publish, if that has ended or `wait` is set.
  absl::Status CollectResult(bool wait);

  const Setup setup_;
  const WholeState state_;
  const CheckpointFolder* const folder_;
  const uint64_t writer_id_;
  uint64_t taken_;
  // Trainer 0 has yet to begin publishing the checkpoint that was taken last.
  bool unpublished_ = false;
  std::optional<uint64_t> published_;
  // The steps for which the script has saved its state last.
  std::optional<uint64_t> script_saved_;
  // The checkpoint that is being published, and the result of its Write.
  uint64_t publishing_steps_ = 0;
  absl::StatusOr<bool> written_;
  std::unique_ptr<BackgroundJob> publishing_;
};

}  // namespace gradwire
