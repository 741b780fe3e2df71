#pragma once

#include <map>

#include "pserver/core/server.h"

namespace gradwire::pserver {

// One pserver process. It keeps the streams, and gives each to the Server of the replica that its
// first message names. It exits when all its Servers have, or when one gives up.
//
// Each call takes an event and returns what to do about it. The class owns no thread, clock or
// socket, so the simulator runs it as it is. After an `exit`, make no further call.
class Host {
 public:
  Host(ServerOptions options, absl::Time now);

  Effects Accepted(absl::Time now, StreamId id, const std::string& peer);
  Effects Received(absl::Time now, StreamId id, const Frame& frame);
  // `status` is UNAVAILABLE if the stream broke, and any other error if the transport itself
  // refused the peer.
  Effects Closed(absl::Time now, StreamId id, const absl::Status& status);
  // An event of the stream that a Fetch has opened: a frame, or why the stream has ended.
  Effects Fetched(absl::Time now, uint32_t slot, const absl::StatusOr<Frame>& frame);
  Effects TaskDone(absl::Time now, const Task& task);
  // Call it several times in each heartbeat interval.
  Effects Tick(absl::Time now);
  // An operator wants the pserver gone, which is no failure of its own. With checkpoints, the first
  // call only asks the trainers to stop, and one that follows it at once is taken for its copy.
  Effects Stop(absl::Time now, absl::string_view signal);
  // The trainers that have no stream are known to be alive, so the wait for them begins anew.
  Effects TrainersAreAlive(absl::Time now);

  v1::PserverStatus Status(absl::Time now) const;
  absl::Status CheckInvariants() const;

 private:
  struct Stream {
    std::string peer;
    // When it opened or last fetched pages, for as long as it has not joined.
    absl::Time idle_since;
    // These are set once it has joined.
    std::optional<uint32_t> trainer;
    uint32_t slot = 0;
  };

  // An error ends this stream and nothing else.
  absl::Status Route(StreamId id, Stream& stream, const Frame& frame);
  // Tells the stream's Server that it has ended, and the log why if that is `worth_a_line`.
  void Forget(StreamId id, const absl::Status& status, bool worth_a_line);
  // Sets the time, calls each Server that has not exited, and returns the effects.
  Effects ForEachServer(absl::Time now, absl::FunctionRef<void(Server&)> call);
  Effects Flush();

  Server::Context context_;
  // By slot. A Server that has exited is null.
  std::map<uint32_t, std::unique_ptr<Server>> servers_;
  std::map<StreamId, Stream> streams_;
};

}  // namespace gradwire::pserver
