#pragma once

#include <map>

#include "pserver/core/server.h"

namespace gradwire::pserver {

// One pserver process: a Server for its own shard, and one for each replica that trainers ask for.
// Its calls are as Server's. It exits when they all have, or when one gives up.
class Host {
 public:
  Host(ServerOptions options, absl::Time now);

  Effects Accepted(absl::Time now, StreamId stream, const std::string& peer);
  Effects Received(absl::Time now, StreamId stream, const Frame& frame);
  Effects Closed(absl::Time now, StreamId stream, const absl::Status& status);
  Effects TaskDone(absl::Time now, Task task);
  Effects Tick(absl::Time now);
  Effects Stop(absl::Time now, absl::string_view signal);
  Effects TrainersAreAlive(absl::Time now);
  v1::PserverStatus Status(absl::Time now) const;

 private:
  struct Route {
    // Until its Join says otherwise.
    uint32_t copy = 0;
    std::string peer;
    bool joined = false;
  };

  // To the copy that the stream's first message names.
  void Reroute(absl::Time now, StreamId stream, const Frame& frame);
  // Does nothing if that copy has exited.
  void Call(absl::Time now, uint32_t copy, absl::FunctionRef<Effects(Server&)> call);
  void CallAll(absl::Time now, absl::FunctionRef<Effects(Server&)> call);
  Effects Flush();

  const ServerOptions options_;
  // By copy, and null once it has exited.
  std::map<uint32_t, std::unique_ptr<Server>> servers_;
  std::map<StreamId, Route> routes_;
  size_t queue_limit_ = 0;
  Effects effects_;
};

}  // namespace gradwire::pserver
