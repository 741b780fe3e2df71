// What a launcher leaves in its folder while its job runs, so that its user can reach the job.

#pragma once

#include <set>
#include <string>
#include <vector>

#include "common/job/roles.h"
#include "common/transport/access.h"

namespace gradwire {

// Names a file for the launcher's children. A trainer makes it if the trainers meet each other
// before they join the job, as in `torch.distributed`, so that none can be restarted alone.
inline constexpr char kTogetherFileVariable[] = "GRADWIRE_TOGETHER_FILE";

// What `gradwire resize` asks of a launcher. A count of 0 stays as it is.
struct SizeRequest {
  int trainers = 0;
  int pservers = 0;
  // The job cannot take that size as it runs, so it is to stop with a checkpoint and start anew.
  bool restarts = false;
};

class JobFiles {
 public:
  explicit JobFiles(const std::string& folder)
      : folder_(folder),
        endpoints_(folder + "/job.endpoints"),
        token_(folder + "/job.token"),
        heartbeat_(folder + "/job.heartbeat"),
        together_(folder + "/job.together"),
        request_(folder + "/job.resize") {}

  // Gives `access` a fresh token, which only this user can read, unless it has one or is insecure.
  absl::Status Write(AccessOptions& access);
  absl::Status WriteEndpoints(const std::vector<std::string>& endpoints) const;
  // Removes what was written.
  void Remove();
  // The file of common/process/launcher_heartbeat.h.
  const std::string& heartbeat() const { return heartbeat_; }
  const std::string& together() const { return together_; }

  // Returns the endpoints, and gives `access` the token if the folder has one.
  absl::StatusOr<std::vector<std::string>> Read(AccessOptions& access) const;

  // Whether a job with pservers is running.
  bool HasEndpoints() const;
  // The names of the processes that have a .pid file.
  std::set<std::string> RunningProcesses() const;

  // A request is a file, which the launcher removes once it has started the processes. It takes
  // only one that its own user has written.
  absl::Status AskForSize(const SizeRequest& request) const;
  bool HasSizeRequest() const;
  std::optional<SizeRequest> ReadSizeRequest() const;
  void RemoveSizeRequest() const;

 private:
  const std::string folder_;
  const std::string endpoints_;
  const std::string token_;
  const std::string heartbeat_;
  const std::string together_;
  const std::string request_;
  std::vector<std::string> written_;
};

// Returns the endpoints that a command's --run_dir, its --endpoints or the variables give, if any.
// With a folder, it gives `access` the token.
absl::StatusOr<std::vector<std::string>> FindJob(const std::string& run_dir, JobPosition job,
                                                 AccessOptions& access);

}  // namespace gradwire
