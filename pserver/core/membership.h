#pragma once

#include "absl/time/time.h"
#include "common/transport/frame.h"
#include "proto/internal/control.pb.h"

namespace gradwire::pserver {

// The holder of one trainer id, as one replica knows it.
struct Member {
  enum State {
    // It has not joined, or has attached since the present view began.
    kWaiting,
    // It is in the view, and has steps to make.
    kWorking,
    // It is in the view, and has sent Finish.
    kFinished,
    // It has said Goodbye.
    kDeparted,
    // It was in a view that has ended, and must attach anew.
    kDismissed,
    // A relaxed job has given it up, and will end without it unless it attaches anew.
    kExpelled,
  };

  bool in_view() const { return state == kWorking || state == kFinished; }
  // Whether the job's end still waits for it.
  bool has_work() const { return state != kFinished && state != kDeparted && state != kExpelled; }
  bool is_gone() const { return state == kDeparted || state == kExpelled; }

  uint32_t id = 0;
  State state = kWaiting;
  // It has sent Pause in this view.
  bool paused = false;
  // It is to go at the next pause; or it is dead for good, as somebody who knows has said.
  bool leaving = false;
  bool lost = false;
  // It has contributed to the view, so its failure is the job's.
  bool has_contributed = false;
  // Its present stream, or 0, and the address from which it last came.
  StreamId stream = 0;
  std::string peer;
  // From its Join.
  uint64_t instance = 0;
  uint64_t attachment = 0;
  bool continues = false;
  std::string address;
  absl::Duration timeout = absl::InfiniteDuration();
  // Counts the instances that have held the id, and the streams that they have mended.
  uint64_t incarnation = 0;
  uint64_t reconnections = 0;
  absl::Time last_heard;
  absl::Time last_sent;
  // Why nobody holds the id, if that is known.
  std::string remark;
  // Another instance that asks for the id, and since when.
  uint64_t rival = 0;
  absl::Time rival_since;
  // The figures of its v1::TrainerStatus.
  uint64_t resident_bytes = 0;
  uint64_t sent_bytes = 0;
  uint64_t received_bytes = 0;
};

// One replica's table of who holds each of the roster's trainer ids, and who is overdue. It goes by
// rank.
class Membership {
 public:
  Membership(const wire::Roster& roster, absl::Duration timeout, absl::Time now);

  // Changes to another roster. No member may have a stream.
  void Reform(const wire::Roster& roster, absl::Time now);

  // Gives the trainer's id to a stream, unless another process holds it rightly. Returns whether
  // that is another instance or attachment than the member had, which is then kWaiting.
  absl::StatusOr<bool> Claim(absl::Time now, uint32_t trainer, StreamId stream,
                             const std::string& peer, const wire::Join& join);
  void Disconnect(absl::Time now, uint32_t trainer);
  // The ReplicaReport.members of those that are waiting for a view. Unless they must be
  // `connected`, a trainer whose stream has broken counts too.
  uint64_t Digest(bool connected) const;

  // The shortest timeout among the pserver and its trainers.
  absl::Duration timeout() const;
  bool IsOverdue(absl::Time now, const Member& member) const {
    return member.has_work() && now - member.last_heard > timeout();
  }
  // Names the trainers that have been absent or silent for too long; empty if there are none.
  std::string Overdue(absl::Time now) const;

  Member& operator[](uint32_t trainer) { return members_[trainer]; }
  const Member& operator[](uint32_t trainer) const { return members_[trainer]; }
  auto begin() { return members_.begin(); }
  auto end() { return members_.end(); }
  auto begin() const { return members_.begin(); }
  auto end() const { return members_.end(); }
  uint32_t size() const { return members_.size(); }

 private:
  // An error unless a newcomer may have an id whose holder has a stream.
  absl::Status Challenge(absl::Time now, Member& member, const wire::Join& join);

  const absl::Duration own_timeout_;
  std::vector<Member> members_;
};

}  // namespace gradwire::pserver
