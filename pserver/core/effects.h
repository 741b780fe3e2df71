#pragma once

#include <optional>
#include <string>
#include <vector>

#include "common/transport/frame.h"
#include "pserver/core/task.h"

namespace gradwire::pserver {

// What the step logic asks of whoever drives it, to be done in the order of the fields.
struct Effects {
  struct Send {
    StreamId stream;
    Frame frame;
  };
  struct Close {
    StreamId stream;
    absl::Status status;
  };

  // If set, the most that a stream's peer may leave unread from now on.
  std::optional<size_t> queue_limit;
  std::vector<Send> sends;
  std::vector<Close> closes;
  // To be run on any thread and in any order, and handed back to Server::TaskDone.
  std::vector<Task> tasks;
  // For the log.
  std::vector<std::string> notes;
  // If set, the pserver's work is over, with this outcome.
  std::optional<absl::Status> exit;
  // What its streams have then been closed with.
  absl::Status farewell;
};

}  // namespace gradwire::pserver
