#pragma once

#include <map>
#include <string>

#include "common/transport/access.h"
#include "tools/launch/launcher.h"
#include "tools/schedulers/volumes.h"

namespace gradwire {

// As the flags of `gradwire manifest`, once they are checked.
struct KubernetesJob {
  using Resources = std::map<std::string, std::string>;

  std::string name = "gradwire";
  std::string image;
  Resources pserver_resources;
  Resources trainer_resources;
  // How many pods of `gradwire serve` follow the job's checkpoints.
  int servers = 0;
  Resources server_resources;
  // The claims that exist.
  Volumes volumes;
  std::string storage = "10Gi";
  std::string storage_class;
  std::string token_secret;
  std::string tls_secret;
};

struct Manifest {
  // A List in JSON, of an Indexed Job and a headless Service for each role, and of the Secret and
  // the checkpoints' claim unless they exist. Servers have a Deployment and a Service.
  std::string text;
  bool holds_secret = false;
};

// Refuses a job that would lose its results. The API server refuses to change a Job or the Secret
// of one manifest to those of another.
absl::StatusOr<Manifest> WriteManifest(const KubernetesJob& job, const LaunchOptions& launch,
                                       const Access& access);

}  // namespace gradwire
