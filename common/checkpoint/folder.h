#pragma once

#include <map>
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
inline CheckpointName NameOf(const v1::Ancestor& id) { return {id.step(), id.generation()}; }

// The checkpoint whose folder has this one's files.
inline CheckpointName HomeOf(const v1::Manifest& manifest) {
  return manifest.has_within() ? NameOf(manifest.within()) : NameOf(manifest);
}

// Names a checkpoint as it lies in the folder of `home`, which is itself or a descendant.
v1::CheckpointId IdOf(CheckpointName name, CheckpointName home);
inline v1::CheckpointId IdOf(CheckpointName name) { return IdOf(name, name); }

// A --checkpoint_dir, which has a folder for each checkpoint. One with no manifest is unfinished.
// A checkpoint that holds only changes has links to all its ancestors' files, so no folder needs
// another.
class CheckpointFolder {
 public:
  CheckpointFolder(Disk& disk, std::string path) : disk_(&disk), path_(std::move(path)) {}

  Disk& disk() const { return *disk_; }
  const std::string& path() const { return path_; }
  std::string PathOf(CheckpointName name) const;
  // What the paths of a checkpoint's files begin with.
  std::string PrefixOf(const v1::CheckpointId& id) const;
  std::string PrefixOf(const v1::Manifest& manifest) const {
    return PrefixOf(IdOf(NameOf(manifest), HomeOf(manifest)));
  }

  // Every checkpoint, finished or not, with the newest first.
  absl::StatusOr<std::vector<CheckpointName>> All() const;
  // Those that have a manifest.
  absl::StatusOr<std::vector<CheckpointName>> Published() const;
  absl::StatusOr<bool> IsPublished(CheckpointName name) const;
  // The ancestors that have a manifest in a checkpoint's folder, with the newest first.
  absl::StatusOr<std::vector<CheckpointName>> Within(CheckpointName home) const;
  // DATA_LOSS if it is damaged, and FAILED_PRECONDITION if its format is newer.
  absl::StatusOr<v1::Manifest> ReadManifest(const v1::CheckpointId& id) const;
  // The pages of some of a checkpoint's own files, as ReadPages gives them. A page that does not
  // fit the manifest's tensors and tables is DATA_LOSS.
  PageSource Pages(const v1::Manifest& manifest, const std::vector<v1::CheckpointFile>& files,
                   const ExtentFilter& wanted = nullptr) const;

  struct Links {
    // False if any file is a copy.
    bool are_hard = true;
    // The size of each checkpoint's files, without its manifest.
    std::map<CheckpointName, uint64_t> bytes;
  };
  // Links all the files in the folder of `parent` into that of `child`. NOT_FOUND if one is gone.
  absl::StatusOr<Links> LinkParent(CheckpointName parent, CheckpointName child) const;
  // Writes the manifest of a checkpoint whose files are durable. Then it removes earlier
  // checkpoints, until `kept` are left with this one. Those that are `damaged` do not count. So
  // that no one file is needed by all, the last place goes to a checkpoint of another base, if any.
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
  // The base of a published checkpoint, or nothing if its manifest cannot be read.
  std::optional<CheckpointName> BaseOf(CheckpointName name) const;
  absl::Status RemoveOld(const v1::Manifest& newest, size_t kept,
                         const std::set<CheckpointName>& damaged) const;

  Disk* disk_;
  std::string path_;
};

}  // namespace gradwire
