#pragma once

#include <optional>
#include <string>
#include <vector>

#include "common/job/roster.h"
#include "common/plan/limits.h"
#include "common/trace/tracer.h"
#include "common/transport/access.h"
#include "common/transport/frame.h"
#include "proto/internal/pserver.pb.h"

namespace gradwire {

// A trainer's place in its cluster. The Worker fills in what follows from the job's options.
struct SessionOptions {
  // The state that a trainer has paused at, as in ClusterView.
  struct Paused {
    uint64_t generation = 0;
    uint64_t version = 0;
    uint64_t steps = 0;
    // The view has ended with no pause, perhaps during the next step, whose version will do too.
    bool was_interrupted = false;
  };

  // This trainer's position in the roster, or by its flags while it has none. The lead has rank 0.
  std::optional<uint32_t> rank() const {
    if (!roster.trainers().empty()) return RankOf(roster, trainer);
    return trainer < trainers ? std::optional(trainer) : std::nullopt;
  }

  // These three are what the flags say. With no endpoints, the job is local.
  std::vector<std::string> endpoints;
  uint32_t trainer = 0;
  uint32_t trainers = 1;
  absl::Duration timeout = kDefaultTimeout;
  Access access;
  // If set, it has started, and the lead's gets the other processes' timelines at the job's end.
  std::shared_ptr<Tracer> tracer;
  // It is polled from any thread. An error fails the job.
  std::function<absl::Status()> interruption;
  Route route = Route::kAuto;
  // If set, it is called on the program's thread with the options of each session that is to begin.
  std::function<absl::Status(const SessionOptions&)> before_joining;

  // These become the fields of the same names in each wire::Join.
  std::vector<v1::Setting> settings;
  std::string address;
  wire::Roster roster;
  bool redirected = false;
  uint32_t slices = 0;
  uint64_t instance = 0;
  bool replayable = false;
  bool rejoins = false;

  // The trainer has had to ask to be taken into the job, and has had no view since.
  bool is_newcomer = false;
  // The process has taken part in a view, so a roster that leaves it out tells it to go.
  bool has_been_member = false;
  // If set, the tensors no longer hold the initial values, and only a view of this state will do.
  std::optional<Paused> paused;
};

// A trainer's tie to one replica, over one stream after another.
struct Link {
  // The state of its present stream.
  enum State { kDisconnected, kJoining, kJoined, kInView, kClosed };

  // What the trainer has heard from the replica since it last attached anew.
  struct Attachment {
    uint64_t number = 1;
    // From the last Welcome, or 0.
    uint64_t boot_id = 0;
    uint64_t incarnation = 0;
    wire::ReplicaReport report;
    wire::Changes changes;
    bool has_sent_view = false;
    // The last step whose totals it has sent.
    uint64_t completed = 0;
    // While it catches up: the members of the view that the trainer waits for, and a view that has
    // come.
    uint64_t awaited_members = 0;
    std::optional<wire::ClusterView> offered_view;
    bool has_sent_done = false;
  };

  bool connected() const { return state != kDisconnected && state != kClosed; }
  // Whether its streams have kept breaking for this long.
  bool flapping(absl::Time now, absl::Duration time) const {
    return breaks >= 3 && now - first_break > time && !connected();
  }

  uint32_t partition = 0;
  State state = kDisconnected;
  Attachment attachment;
  // Otherwise the replica has no part in the steps.
  bool in_sync = true;
  // The last stream got no Welcome.
  bool unreachable = false;
  bool ever_welcomed = false;
  absl::Duration pserver_timeout = absl::InfiniteDuration();

  absl::Time opened;
  absl::Time last_heard;
  absl::Time last_sent;
  // Why the pserver is ending the present stream, if it has said so.
  absl::Status farewell;
  std::string last_error;
  // The streams that have broken since the link last got anywhere, and when the first did.
  int breaks = 0;
  absl::Time first_break;
  absl::Time retry_at;
  absl::Duration back_off;
};

// What a trainer's logic asks of whoever has its sockets, to be done in the order of the fields.
// Each number is a link's.
struct StreamEffects {
  struct Send {
    uint32_t link;
    Frame frame;
  };

  // Drop what these streams have not sent yet, and end them. No event of theirs is expected.
  std::vector<uint32_t> cuts;
  // Keep these streams for the next session, as this one is over. No event of theirs is expected.
  std::vector<uint32_t> parks;
  // Open a stream for these links, or take one to the same address that has been parked.
  std::vector<uint32_t> connects;
  // Drop what these streams have not sent yet.
  std::vector<uint32_t> discards;
  std::vector<Send> sends;
  // End these streams, after what has been sent. No event of theirs is expected.
  std::vector<uint32_t> closes;
};

// A trainer's links, one for each replica of the roster's layout. It opens and mends their streams,
// and knows when a pserver is overdue. The Session decides what a broken link means for the job.
class Links {
 public:
  // `options` and `plan` must outlive it.
  Links(const SessionOptions& options, const v1::Plan& plan, absl::Time now);

  // The time of the event that is being handled.
  absl::Time now() const { return now_; }
  void SetTime(absl::Time now) { now_ = now; }

  // Opens the streams that are due. `ends_view` goes into their Joins.
  void ConnectWhereDue(bool ends_view);
  void Welcomed(uint32_t index, const wire::Welcome& welcome);
  // The link's stream is gone, and another is to be opened after a pause.
  void Retry(uint32_t index);
  // Drops the link's stream, if it has one.
  void Cut(uint32_t index);
  // Leaves the link's stream to the next session. Nothing that it has yet to send may be borrowed.
  void Park(uint32_t index);
  // Drops the stream and all that the replica has said, and asks it for a new view.
  void Reattach(uint32_t index, uint64_t number);
  void Send(uint32_t index, wire::TrainerMessage message, Payload payload = {}, uint32_t turn = 0);
  // Sends a last message in place of all that is queued, and ends the stream.
  void SendAndClose(uint32_t index, const wire::TrainerMessage& message);
  StreamEffects TakeEffects() { return std::exchange(effects_, {}); }

  // An error names the pservers that are in sync and have been away for too long.
  absl::Status CheckDeadlines() const;
  // Names the pservers that are not there or have fallen silent. It is empty if there are none.
  std::string AwaitedPservers() const;
  // "pserver 1 (10.0.0.5:4711)".
  std::string Name(uint32_t index) const;

  // Whether any partition has several replicas.
  bool replicated() const { return links_.size() > by_partition_.size(); }
  const std::vector<uint32_t>& ReplicasOf(uint32_t partition) const {
    return by_partition_[partition];
  }
  // Another replica of the link's partition that is in the view.
  std::optional<uint32_t> SiblingOf(uint32_t index) const;

  Link& operator[](uint32_t index) { return links_[index]; }
  const Link& operator[](uint32_t index) const { return links_[index]; }
  auto begin() const { return links_.begin(); }
  auto end() const { return links_.end(); }
  uint32_t size() const { return links_.size(); }

 private:
  bool MayConnect(uint32_t index) const;
  // Why the trainer should give up on a link, or an empty string if it should not.
  std::string WhyOverdue(uint32_t index) const;

  const SessionOptions& options_;
  const v1::Plan& plan_;
  absl::Time now_;
  std::vector<Link> links_;
  std::vector<std::vector<uint32_t>> by_partition_;
  StreamEffects effects_;
};

}  // namespace gradwire
