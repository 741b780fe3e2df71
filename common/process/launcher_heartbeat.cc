#include "common/process/launcher_heartbeat.h"

#include <utility>

#include "common/base/environment.h"

namespace gradwire {

LauncherHeartbeat::LauncherHeartbeat() { ReadText(kHeartbeatFileVariable, path_); }

bool LauncherHeartbeat::HasBeaten() {
  if (!present()) return false;
  std::error_code error;
  const auto beat = std::filesystem::last_write_time(path_, error);
  return !error && std::exchange(last_beat_, beat) != beat;
}

}  // namespace gradwire
