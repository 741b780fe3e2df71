#pragma once

#include <map>

#include "common/checkpoint/folder.h"

namespace gradwire {

// Finds the newest checkpoint that is whole. Most damage shows only while the pages are read, so
// whoever meets DATA_LOSS there rejects the checkpoint, and asks again. The ancestors before a
// damaged link are still whole, and are found through their descendants' folders.
class CheckpointFinder {
 public:
  using Warn = std::function<void(const std::string&)>;

  CheckpointFinder(CheckpointFolder folder, Warn warn)
      : folder_(std::move(folder)), warn_(std::move(warn)) {}

  // Nothing if the folder has no checkpoint, and an error if it has only damaged ones.
  absl::StatusOr<std::optional<v1::Manifest>> Newest();
  // `damage` names the file at fault, as every DATA_LOSS of a checkpoint does.
  void Reject(const v1::Manifest& manifest, const absl::Status& damage);

  const CheckpointFolder& folder() const { return folder_; }
  // The checkpoints whose folders have a damaged file.
  std::set<CheckpointName> damaged() const;
  const std::string& first_damage() const { return first_damage_; }

 private:
  // The newest checkpoint in the folder of `home` that is not known to be damaged.
  absl::StatusOr<std::optional<CheckpointName>> NewestWithin(CheckpointName home) const;
  void Reject(const v1::CheckpointId& id, CheckpointName culprit, const absl::Status& damage);

  const CheckpointFolder folder_;
  const Warn warn_;
  // For each folder with damage: the oldest checkpoint there that cannot be used.
  std::map<CheckpointName, CheckpointName> first_damaged_;
  std::string first_damage_;
};

}  // namespace gradwire
