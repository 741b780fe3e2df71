#pragma once

#include <set>

#include "common/checkpoint/page_file.h"

namespace gradwire {

struct CheckpointName {
  uint64_t step = 0;
  uint64_t generation = 0;

  bool operator==(const CheckpointName&) const = default;
  bool operator<(const CheckpointName& other) const {
    return std::pair(step, generation) < std::pair(other.step, other.generation);
  }
};

inline CheckpointName NameOf(const v1::Manifest& manifest) {
  return {manifest.step(), manifest.generation()};
}

inline CheckpointName NameOf(const v1::CheckpointId& id) { return {id.step(), id.generation()}; }

// A --checkpoint_dir, which has a folder for each checkpoint. One with no manifest is unfinished.
class CheckpointFolder {
 public:
  CheckpointFolder(Disk& disk, std::string path) : disk_(&disk), path_(std::move(path)) {}

  Disk& disk() const { return *disk_; }
  const std::string& path() const { return path_; }
  std::string PathOf(CheckpointName name) const;

  // Every checkpoint, finished or not, with the newest first.
  absl::StatusOr<std::vector<CheckpointName>> All() const;
  // Those that have a manifest.
  absl::StatusOr<std::vector<CheckpointName>> Published() const;
  absl::StatusOr<bool> IsPublished(CheckpointName name) const;
  // DATA_LOSS if it is damaged, and FAILED_PRECONDITION if its format is newer.
  absl::StatusOr<v1::Manifest> ReadManifest(CheckpointName name) const;
  // The pages of some of a checkpoint's files, in the extents that are `wanted`. A page that does
  // not fit the manifest's tensors and tables is DATA_LOSS.
  PageSource Pages(const v1::Manifest& manifest, std::vector<v1::CheckpointFile> files,
                   ExtentFilter wanted = nullptr) const;

  // Begins one partition's file of a checkpoint.
  std::unique_ptr<PageWriter> NewShardFile(CheckpointName name, uint32_t partition,
                                           uint64_t writer) const;
  // Writes the manifest of a checkpoint whose files are durable. Then it removes earlier
  // checkpoints, until `kept` are left with this one. Those that are `damaged` do not count.
  absl::Status Publish(const v1::Manifest& manifest, uint64_t writer, size_t kept,
                       const std::set<CheckpointName>& damaged = {}) const;
  // Removes the checkpoints that have no manifest. Nobody may be writing one.
  void RemoveUnfinished() const;
  // Writes, syncs and renames a file as a checkpoint would, and removes it again.
  absl::Status CheckWritable(uint64_t writer) const;

  // Empty files, by which processes see that they share the folder, or that its job has finished.
  static std::string MarkName(uint64_t mark);
  static std::string FinishedName(uint64_t job);
  absl::Status Touch(const std::string& name) const;
  absl::StatusOr<bool> Has(const std::string& name) const {
    return disk_->Exists(path_ + "/" + name);
  }
  void Remove(const std::string& name) const { disk_->Remove(path_ + "/" + name); }
  bool AnyJobHasFinished() const;
  // Removes the empty files of both kinds.
  void RemoveMarks() const;

 private:
  Disk* disk_;
  std::string path_;
};

}  // namespace gradwire
