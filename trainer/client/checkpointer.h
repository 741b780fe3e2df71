#pragma once

#include "common/job/job_options.h"
#include "common/process/folder_lock.h"
#include "trainer/client/runtime.h"
#include "trainer/client/whole_state.h"

namespace gradwire {

// Keeps other jobs out of the checkpoint folder for as long as the result lives. Only the lead of
// a job that saves gets one.
absl::StatusOr<std::optional<FolderLock>> ClaimFolder(const JobOptions& options, bool leads,
                                                      const std::vector<std::string>& endpoints);
// Returns the program in the checkpoint that the job will go on from. It is empty if there is none,
// or only one that the CheckpointSource will refuse.
absl::StatusOr<v1::Program> CheckpointedProgram(const JobOptions& options);

// The hash of common/checkpoint/state_hash.h, after a number of steps.
struct StateHash {
  uint64_t steps = 0;
  uint64_t hash = 0;
};

// A trainer's part in making checkpoints. The partitions write their own files; the lead asks them
// to, adds what no partition has, and publishes the manifest. With no folder it does nothing.
class Checkpointer {
 public:
  // All must outlive it, and the store must have finished or been aborted before it ends.
  struct Setup {
    Runtime& runtime;
    ParameterStore& store;
    const StoreContents& contents;
    // The view with which the trainer has started.
    const wire::ClusterView& view;
    const JobOptions& options;
    const SessionOptions& cluster;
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
  // Whether the lead's next commit should ask for a checkpoint: --checkpoint_interval has passed
  // since the last was taken, and that one is durable. An error is that checkpoint's.
  absl::StatusOr<bool> IsTime();
  // Has the partitions take a snapshot. Call it between two steps, when `steps` are complete and no
  // later one has been applied. In a sync job only the lead's call does anything.
  absl::Status Take(uint64_t steps);
  // Has the lead publish what was taken last, in the background, once the partitions have written
  // it. An error is that of an earlier checkpoint.
  absl::Status Publish();
  // Gives up the checkpoint that is under way, after the store's view has ended.
  void Abandon();
  // Takes and publishes the job's last checkpoint, and waits until that is durable.
  absl::Status Conclude(uint64_t steps);

  // Leaves no checkpoint under way, before a pause at which `steps` are complete.
  absl::Status Settle(uint64_t steps);

  // The lead's hashes of the bases that have become durable since the last call.
  std::vector<StateHash> TakeHashes() { return std::exchange(hashes_, {}); }
  // Adds the hash of the job's last state to those, unless a checkpoint has given it.
  absl::Status HashLastState(uint64_t steps);

  // Keeps what a script needs in order to go on after `steps`.
  absl::Status SaveScript(uint64_t steps, absl::string_view state);
  // What a trainer saved in the checkpoint that this view began from, which may be an earlier
  // job's.
  absl::StatusOr<std::optional<Payload>> LoadScript(uint32_t trainer) const;
  // Likewise for the local state of this trainer's store, if that has any.
  absl::Status SaveLocalState(uint64_t steps);
  absl::Status RestoreLocalState();

 private:
  bool leads() const { return setup_.cluster.rank() == 0; }
  // The steps between checkpoints, which is UINT64_MAX if they go by the clock alone.
  uint64_t Every() const;
  absl::Status Snapshot(uint64_t steps, bool writes) const;
  // Waits for each partition's result.
  absl::StatusOr<std::vector<wire::Response>> AwaitSnapshot(uint64_t steps) const;
  // Publishes a checkpoint. It is not `published` if a partition has no file of it, since the
  // replica that was to write it has been replaced, or if its parent is gone.
  struct Written {
    bool published = false;
    // An increment has none.
    std::optional<uint64_t> hash;
    // False if its parent's files had to be copied.
    bool has_hard_links = true;
  };
  absl::StatusOr<Written> Write(uint64_t steps) const;
  absl::Status AddFilesOfTrainers(v1::Manifest& manifest) const;
  // The folder of the checkpoint that the view has begun from, which must be known to this trainer.
  absl::StatusOr<const CheckpointFolder*> FolderOfOrigin() const;
  // Returns the error of the last Publish, if that has ended or `wait` is set.
  absl::Status CollectResult(bool wait);

  const Setup setup_;
  const WholeState state_;
  const CheckpointFolder* const folder_;
  // Without hard links, an increment would write more than a base does.
  bool takes_increments_ = true;
  const uint64_t writer_id_;
  uint64_t taken_;
  // When it was taken, by the runtime's clock.
  double taken_at_;
  // The lead has yet to begin publishing the checkpoint that was taken last.
  bool unpublished_ = false;
  std::optional<uint64_t> published_;
  // The steps for which the script and the store have saved their states last.
  std::optional<uint64_t> script_saved_;
  std::optional<uint64_t> local_state_saved_;
  // The checkpoint that is being published, and the result of its Write.
  uint64_t publishing_steps_ = 0;
  absl::StatusOr<Written> written_;
  std::vector<StateHash> hashes_;
  std::optional<uint64_t> last_hashed_;
  std::unique_ptr<BackgroundJob> publishing_;
};

}  // namespace gradwire
