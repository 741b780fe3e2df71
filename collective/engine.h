#pragma once

#include <deque>
#include <map>
#include <memory>
#include <vector>

#include "collective/call_numbers.h"
#include "collective/run.h"
#include "common/process/wait_notice.h"
#include "common/transport/frame.h"

namespace gradwire::collective {

// One rank's side of proto/internal/collective.proto, once the streams stand. It owns no thread,
// clock or socket. After any call, call `Settle()` and carry out `TakeEffects()`.
class Engine {
 public:
  struct Effects {
    std::vector<std::pair<int, Frame>> sends;
    // End the streams to these ranks. No event of theirs is expected.
    std::vector<int> closes;
    // Lines for the user, which say whom a call has long been waiting for.
    std::vector<std::string> notes;
  };

  // `timeouts` are by rank: how long each waits for a silent peer.
  Engine(int rank, const std::vector<absl::Duration>& timeouts, absl::Time now);

  void Submit(std::shared_ptr<Operation> operation);
  void Received(absl::Time now, int rank, const Frame& frame);
  // Returns where the payload of a frame that is arriving can be received, if it has its place in a
  // call's output. The rank's earlier frames must have been handled.
  std::optional<Destination> Place(int rank, const std::string& header, size_t bytes) const;
  void Closed(int rank);
  // Call it several times in each heartbeat interval.
  void Tick(absl::Time now);
  // Fails what is under way, and says goodbye.
  void Leave();

  Effects TakeEffects() { return std::exchange(effects_, {}); }
  // Completes the calls that have ended and whose memory no stream uses any more.
  void Settle();
  bool has_peers() const;
  // Counts the channels that take memory: those with a call under way, and the broken ones.
  size_t channels() const { return channels_.size(); }

 private:
  struct Peer {
    absl::Duration timeout;
    absl::Time last_heard;
    // Empty while it is there; else what became of it.
    std::string fate;
    size_t held_bytes = 0;
  };

  // A message that came before its call was ready for it.
  struct Held {
    int rank;
    wire::PeerMessage header;
    Payload payload;
    size_t bytes;
  };

  struct Channel {
    uint64_t id = 0;
    // Of `run`, or else of the next call.
    uint64_t sequence = 0;
    // The channel of a group with a hub is never forgotten, and needs no `numbers`.
    bool has_hub = false;
    CallNumbers numbers{sequence};
    std::optional<Run> run;
    std::deque<std::shared_ptr<Operation>> queue;
    std::vector<Held> held;
    // Calls from `broken_at` on fail with `failure`.
    uint64_t broken_at = UINT64_MAX;
    absl::Status failure;
  };

  Channel& ChannelOf(uint64_t id, bool has_hub);
  static wire::PeerMessage HeaderOf(const Channel& channel);
  void ForgetIfIdle(const Channel& channel);
  // Does all that can be done on the channel now.
  void Advance(Channel& channel);
  void Begin(Channel& channel);
  void Deliver(Channel& channel);
  void OnAllAnnounced(Channel& channel);
  absl::Status FinishEagerly(Channel& channel, const TransferSetup& setup);
  // `results` are by member, or empty.
  void SendSummary(const Channel& channel, const std::vector<Payload>& results = {});
  void SummarizeLongWaits(absl::Time now);
  // The error names the members that are gone, of those that the call awaits or else of `all`.
  absl::Status CheckPeersAreThere(const Run& run, bool all) const;
  void AlertHub(Channel& channel);
  void OnFailure(Channel& channel, int rank, wire::PeerMessage header);
  void Break(Channel& channel, uint64_t sequence, const absl::Status& cause);
  // Ends the run in a way that the other members cannot know of, and tells them.
  void Fail(Channel& channel, const absl::Status& cause);
  void Lose(int rank, std::string fate);
  void UpdatePresence(absl::Time now);
  void NoteLongWait(absl::Time now);
  void BreakDeadlock();
  void Send(int rank, const wire::PeerMessage& header, Payload payload = {});
  void SendData(Channel& channel, int member, Body body, const Payload& bytes);

  const int rank_;
  std::vector<Peer> peers_;
  std::vector<wire::Presence> presences_;
  absl::Time next_heartbeat_;
  std::map<uint64_t, Channel> channels_;
  // A new channel's numbers begin here, above all that a forgotten one has used.
  uint64_t first_sequence_ = 1;
  // Those that have a run.
  std::map<uint64_t, Channel*> active_;
  WaitNotice wait_notice_;
  Effects effects_;
  bool left_ = false;
};

}  // namespace gradwire::collective
