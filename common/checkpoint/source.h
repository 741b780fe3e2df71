#pragma once

#include "common/checkpoint/finder.h"
#include "proto/internal/control.pb.h"

namespace gradwire {

// A job's checkpoints, and those of an earlier job to begin from while it has none. It says which
// one the job goes on from. It is for one thread at a time.
class CheckpointSource {
 public:
  struct Options {
    // The folders of --checkpoint_dir and --continue_from.
    std::optional<CheckpointFolder> own;
    std::optional<CheckpointFolder> earlier;
    // The job's settings and its program, which a checkpoint must agree with.
    v1::Manifest job;
    uint64_t last_step = UINT64_MAX;
    // Gets the lines about damage, and about the earlier job.
    CheckpointFinder::Warn say;
  };

  explicit CheckpointSource(Options options);

  // Sets the view's origin, checkpoint, version and steps to those of the newest checkpoint that is
  // not known to be damaged. With none, it leaves the view as it is. A checkpoint of another job is
  // an error, and stays untouched.
  absl::Status Choose(const v1::Plan& plan, wire::ClusterView& view);
  // One partition's pages of the checkpoint that was chosen last. `partition` must outlive them.
  PageSource Pages(const v1::PserverProgram& partition) const;
  // Reading that checkpoint has shown it damaged, so Choose will pass over it.
  void Reject(const absl::Status& damage) { finder_->Reject(chosen_, damage); }

  // The folder of the job's own checkpoints, or null if it has none.
  const CheckpointFolder* folder() const { return own_ ? &own_->folder() : nullptr; }
  // The folder of --continue_from, or null.
  const CheckpointFolder* earlier_folder() const {
    return earlier_ ? &earlier_->folder() : nullptr;
  }
  // The manifest of a new checkpoint, with no files yet.
  v1::Manifest ManifestOf(const v1::Plan& plan, CheckpointName name) const;
  // Publishes it in the job's own folder, as CheckpointFolder::Publish does.
  absl::Status Publish(const v1::Manifest& manifest, uint64_t writer, size_t kept) const;

 private:
  absl::Status CheckFits(const v1::Plan& plan, const v1::Manifest& saved, bool resumes) const;

  const Options options_;
  std::optional<CheckpointFinder> own_;
  std::optional<CheckpointFinder> earlier_;
  // The checkpoint that was chosen last, and which of those two has found it.
  v1::Manifest chosen_;
  CheckpointFinder* finder_ = nullptr;
  bool has_chosen_ = false;
};

}  // namespace gradwire
