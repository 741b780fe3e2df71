#pragma once

#include <map>
#include <string>

#include "common/rpc/access.h"
#include "tools/launch/launcher.h"

namespace gradwire {

// By their names alone.
bool IsWithin(const std::string& path, const std::string& folder);

// As the flags of `gradwire manifest`, once they are checked.
struct KubernetesJob {
  using Resources = std::map<std::string, std::string>;

  bool HasVolumeFor(const std::string& path) const;

  std::string name = "gradwire";
  std::string image;
  Resources pserver_resources;
  Resources trainer_resources;
  // The claims, by where they are mounted.
  std::map<std::string, std::string> volumes;
  std::string storage = "10Gi";
  std::string storage_class;
  std::string token_secret;
  std::string tls_secret;
};

// A List in JSON, of an Indexed Job and a headless Service for each role, and of the Secret and the
// checkpoints' claim unless they exist.
absl::StatusOr<std::string> WriteManifest(const KubernetesJob& job, const LaunchOptions& launch,
                                          const Access& access);

}  // namespace gradwire
