// What a launcher leaves in its folder while its job runs, so that its user can reach the job.

#pragma once

#include <string>
#include <vector>

#include "common/transport/access.h"

namespace gradwire {

// Names a file for the launcher's children. A trainer makes it if the trainers meet each other
// before they join the job, as in `torch.distributed`, so that none can be restarted alone.
inline constexpr char kTogetherFileVariable[] = "GRADWIRE_TOGETHER_FILE";

class JobFiles {
 public:
  explicit JobFiles(const std::string& folder)
      : endpoints_(folder + "/job.endpoints"),
        token_(folder + "/job.token"),
        heartbeat_(folder + "/job.heartbeat"),
        together_(folder + "/job.together") {}

  // Gives `access` a fresh token, which only this user can read, unless it has one or is insecure.
  absl::Status Write(const std::vector<std::string>& endpoints, AccessOptions& access);
  // Removes what was written.
  void Remove();
  // The file of common/process/launcher_heartbeat.h.
  const std::string& heartbeat() const { return heartbeat_; }
  const std::string& together() const { return together_; }

  // Returns the endpoints, and gives `access` the token if the folder has one.
  absl::StatusOr<std::vector<std::string>> Read(AccessOptions& access) const;

 private:
  const std::string endpoints_;
  const std::string token_;
  const std::string heartbeat_;
  const std::string together_;
  std::vector<std::string> written_;
};

}  // namespace gradwire
