#pragma once

#include <deque>
#include <optional>

#include "tools/launch/child.h"
#include "tools/launch/line_splitter.h"

namespace gradwire {

// One of a launcher's processes, through all its restarts.
struct Process {
  // A messenger tells the job that the trainer with its id is lost.
  enum Role { kPserver, kTrainer, kMessenger };

  struct Output {
    Descriptor pipe;
    int destination;
    LineSplitter splitter;
  };

  bool running() const { return !wait_status; }
  // "trainer-1".
  std::string name() const {
    return absl::StrCat(role == kPserver   ? "pserver-"
                        : role == kTrainer ? "trainer-"
                                           : "resize-",
                        id);
  }
  // "trainer-1 exited with status 3".
  std::string DescribeEnd() const {
    return absl::StrCat(name(), " ",
                        frozen ? "was frozen for longer than the --timeout"
                               : DescribeExit(wait_status.value_or(0)));
  }

  Role role = kPserver;
  uint32_t id = 0;
  std::vector<std::string> command;
  Environment environment;
  // The job needs it, as far as the launcher has seen; and it has done so at some time.
  bool is_member = false;
  bool was_member = false;
  // It has ended outside the job, so its id may go to a trainer that someone else has started.
  bool retired = false;

  pid_t pid = 0;
  std::vector<Output> outputs;
  std::string log_path;
  Descriptor log;
  std::deque<std::string> tail;
  // It makes this file, and so has `echoed`, if it stops only because of another process.
  std::string echo_file;
  bool echoed = false;
  // The launcher has killed it for being frozen.
  bool frozen = false;
  // Until it has been started, it counts as having ended.
  std::optional<int> wait_status = 0;
};

}  // namespace gradwire
