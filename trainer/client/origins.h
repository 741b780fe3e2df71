#pragma once

#include "common/checkpoint/finder.h"
#include "proto/internal/pserver.pb.h"

namespace gradwire {

// Where a job's state comes from, other than its initial values. For one thread at a time.
class Origins {
 public:
  struct Options {
    // The job's own checkpoints, and those of an earlier job to begin from while it has none.
    std::optional<CheckpointFolder> own;
    std::optional<CheckpointFolder> earlier;
    // Its settings and its program.
    v1::Manifest job;
    uint64_t last_step = UINT64_MAX;
    // Of damage, and of the earlier job.
    CheckpointFinder::Warn say;
  };

  struct Origin {
    // With the version, the steps and the checkpoint.
    v1::Started start;
    // Each lies within one of the plan's blocks or buckets. After DATA_LOSS, call Find again.
    PageSource pages;
  };

  explicit Origins(Options options);

  // Nothing if the job starts from its initial values. `plan` must outlive the result. A checkpoint
  // of another job is an error, and is left as it is.
  absl::StatusOr<std::optional<Origin>> Find(const v1::Plan& plan);

  // Null if the job has no checkpoints.
  const CheckpointFolder* folder() const { return own_ ? &own_->folder() : nullptr; }
  // With no files yet.
  v1::Manifest ManifestOf(const v1::Plan& plan, CheckpointName name) const;
  absl::Status Publish(const v1::Manifest& manifest, uint64_t writer) const;

 private:
  absl::Status CheckFits(const v1::Plan& plan, const v1::Manifest& saved, bool resumes) const;

  const Options options_;
  std::optional<CheckpointFinder> own_;
  std::optional<CheckpointFinder> earlier_;
};

}  // namespace gradwire
