#pragma once

#include "trainer/client/session.h"

namespace gradwire {

// Gives a Session its time and its streams, apart from the callers. So gradients and values travel,
// and heartbeats go on, whatever the trainer is doing. Any thread may call it.
class SessionDriver {
 public:
  using Command = std::function<void(Session&)>;
  using Condition = absl::FunctionRef<bool(Session&)>;

  // Waits until the session is over.
  virtual ~SessionDriver() = default;

  // Commands run in their order. A `lazy` one may wait for the next Post or Await, which spares the
  // driver one waking.
  virtual void Post(Command command, bool lazy = false) = 0;
  // Waits until the condition holds, the session is over, or `patience` has passed. The condition
  // has the session to itself while it runs, and is not called again once it holds.
  virtual void Await(Condition condition, absl::Duration patience = absl::InfiniteDuration()) = 0;
  // Replaces a session that is over by a new one, which takes up the streams that it has parked.
  // With none of those it returns false, and does nothing. No other call may be under way.
  virtual bool Restart(const SessionOptions& options, const StoreContents& contents) = 0;
};

// Work that goes on while its owner does. The destructor waits for it.
class BackgroundJob {
 public:
  virtual ~BackgroundJob() = default;

  // Returns whether the work has ended, after waiting for that if `wait` is set.
  virtual bool HasEnded(bool wait) = 0;
};

// All that a Worker needs of the machine: threads, sockets, files, random numbers, time and a log.
// The simulator has its own, and so runs the Worker that users do.
class Runtime {
 public:
  virtual ~Runtime() = default;

  virtual std::unique_ptr<SessionDriver> Drive(SessionOptions options, StoreContents contents) = 0;
  virtual std::unique_ptr<BackgroundJob> InBackground(std::function<void()> work) = 0;
  virtual Disk& disk() = 0;
  // A number that is not 0, and that no other process or call gets.
  virtual uint64_t NewId() = 0;
  // A clock that never goes back.
  virtual double Seconds() = 0;
  virtual void Log(const std::string& line) = 0;
};

}  // namespace gradwire
