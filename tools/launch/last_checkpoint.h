#pragma once

#include <functional>
#include <set>
#include <string>

#include "absl/time/time.h"
#include "tools/launch/keeper.h"

namespace gradwire {

struct StoppingJob {
  // The process groups of its trainers.
  std::set<pid_t> trainers;
  std::string checkpoint_dir;
  absl::Duration timeout;
  // Waits briefly, relays the processes' output, and reaps those that have ended.
  std::function<void()> poll;
};

// Asks the trainers to stop with a checkpoint, and says which checkpoint there is once they have
// ended. It gives up on a second signal, or when nothing has been written for the timeout.
void AwaitLastCheckpoint(Keeper& keeper, const StoppingJob& job);

}  // namespace gradwire
