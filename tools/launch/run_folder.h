#pragma once

#include <string>

#include "common/base/status.h"

namespace gradwire {

// Where a run's logs go: the folder that the user named, or a temporary one.
class RunFolder {
 public:
  RunFolder() = default;
  RunFolder(const RunFolder&) = delete;
  // Removes a temporary folder, unless it is kept.
  ~RunFolder();

  // `named` may be empty.
  absl::Status Create(const std::string& named);
  // For the logs of a failure.
  void Keep() { temporary_ = false; }
  // Absolute.
  const std::string& path() const { return path_; }

 private:
  std::string path_;
  bool temporary_ = false;
};

}  // namespace gradwire
