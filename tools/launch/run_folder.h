#pragma once

#include <string>

#include "tools/launch/keeper.h"

namespace gradwire {

// Where a run's logs go: the folder that the user named, or a temporary one.
class RunFolder {
 public:
  RunFolder() = default;
  RunFolder(const RunFolder&) = delete;
  // Removes a temporary folder, unless it is kept.
  ~RunFolder();

  // `named` may be empty. Otherwise the keeper holds the folder, and another launcher is refused.
  absl::Status Create(Keeper& keeper, const std::string& named);
  // Keeps the folder if `launched` says that a process has failed, since its log is there.
  void KeepIfChildFailed(const absl::Status& launched);
  // Absolute.
  const std::string& path() const { return path_; }

 private:
  std::string path_;
  bool temporary_ = false;
};

}  // namespace gradwire
