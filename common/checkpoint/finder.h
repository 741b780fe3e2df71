#pragma once

#include "common/checkpoint/folder.h"

namespace gradwire {

// Finds the newest checkpoint that is whole. Most damage shows only while the pages are read, so
// whoever meets DATA_LOSS there rejects the checkpoint, and asks again.
class CheckpointFinder {
 public:
  using Warn = std::function<void(const std::string&)>;

  CheckpointFinder(CheckpointFolder folder, Warn warn)
      : folder_(std::move(folder)), warn_(std::move(warn)) {}

  // Nothing if the folder has no checkpoint, and an error if it has only damaged ones.
  absl::StatusOr<std::optional<v1::Manifest>> Newest();
  void Reject(CheckpointName name, const absl::Status& damage);

  const CheckpointFolder& folder() const { return folder_; }
  const std::set<CheckpointName>& damaged() const { return damaged_; }
  const std::string& first_damage() const { return first_damage_; }

 private:
  const CheckpointFolder folder_;
  const Warn warn_;
  std::set<CheckpointName> damaged_;
  std::string first_damage_;
};

}  // namespace gradwire
