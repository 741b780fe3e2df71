// A trainer that is loading its model or its data has no connection yet, so its peers cannot tell
// it from one that will never come. A launcher can. For as long as all its trainers are alive and
// none is frozen, it keeps touching a file, and each touch starts the peers' timeouts anew.

#pragma once

#include <filesystem>
#include <string>

namespace gradwire {

// Names the file, for the launcher's children.
inline constexpr char kHeartbeatFileVariable[] = "GRADWIRE_HEARTBEAT_FILE";

// The waiting process's side.
class LauncherHeartbeat {
 public:
  LauncherHeartbeat();

  // Whether this process was started by such a launcher.
  bool present() const { return !path_.empty(); }
  // Whether the file has been touched since the last call.
  bool HasBeaten();

 private:
  std::string path_;
  std::filesystem::file_time_type last_beat_;
};

}  // namespace gradwire
