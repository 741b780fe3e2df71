#pragma once

#include <map>

#include "pserver/core/server.h"

namespace gradwire::pserver {

// One pserver process. It keeps the streams, and gives each to the Server of the replica that its
// first message names. It exits when all its Servers have, or when one gives up.
//
// It also keeps the roster. A new layout gets new Servers, and the old ones' partitions stay for
// the handover. A process that the roster leaves out has no Server, and exits once that is over.
//
// Each call takes an event and returns what to do about it. The class owns no thread, clock or
// socket, so the simulator runs it as it is. After an `exit`, make no further call.
class Host {
 public:
  // With no `roster`, the options say who belongs to the job.
  Host(ServerOptions options, absl::Time now, std::optional<wire::Roster> roster = std::nullopt);

  Effects Accepted(absl::Time now, StreamId id, const std::string& peer);
  Effects Received(absl::Time now, StreamId id, const Frame& frame);
  // `status` is UNAVAILABLE if the stream broke, and any other error if the transport itself
  // refused the peer.
  Effects Closed(absl::Time now, StreamId id, const absl::Status& status);
  // An event of the stream that a Fetch has opened: a frame, or why the stream has ended.
  Effects Fetched(absl::Time now, FetchKey key, const absl::StatusOr<Frame>& frame);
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
    // When it opened or last spoke, for as long as it has not joined.
    absl::Time idle_since;
    bool has_spoken = false;
    // These are set once it has joined. A candidate has no rank.
    std::optional<uint32_t> trainer;
    std::optional<uint32_t> rank;
    uint32_t slot = 0;
  };

  // An error from these ends the message's stream and nothing else.
  absl::Status Route(StreamId id, Stream& stream, const Frame& frame);
  absl::Status HandleJoin(StreamId id, Stream& stream, const wire::Join& join);
  absl::Status HandleFetch(StreamId id, const wire::TrainerMessage& message);
  // Answers a fetch, once the pages' rows have come from the disk.
  void ServePages(StreamId id, uint64_t request_id, std::vector<Page> pages);
  absl::Status HandleResize(StreamId id, const wire::Resize& request);
  // Adopts a roster that is newer, and ends the handover if the sender has seen it end.
  absl::Status HearOf(const wire::Roster& roster);

  void Adopt(const wire::Roster& roster);
  void EndHandover();
  // Has a stream's trainer join again with this roster and id.
  void Redirect(StreamId id, wire::Roster roster, std::optional<uint32_t> trainer = std::nullopt);
  void Send(StreamId id, const wire::PserverMessage& message, Payload payload = {});
  bool InRoster() const;
  bool IsEnding() const;
  // The Server that speaks for the process, or null.
  Server* first() const { return servers_.contains(0) ? servers_.at(0).get() : nullptr; }

  // Tells the stream's Server that it has ended, and the log why if that is `worth_a_line`.
  void Forget(StreamId id, const absl::Status& status, bool worth_a_line);
  // Sets the time, calls each Server that has not exited, and returns the effects.
  Effects ForEachServer(absl::Time now, absl::FunctionRef<void(Server&)> call);
  Effects Flush();

  Context context_;
  // By slot. A Server that has exited is null.
  std::map<uint32_t, std::unique_ptr<Server>> servers_;
  std::map<StreamId, Stream> streams_;
  // With no Server: when the process was last needed, and its exit status once it is not.
  absl::Time needed_at_;
  std::optional<absl::Status> exit_;
};

}  // namespace gradwire::pserver
