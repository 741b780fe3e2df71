#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "absl/time/time.h"
#include "common/transport/frame.h"
#include "proto/internal/pserver.pb.h"

namespace gradwire::pserver {

// Who is connected, who holds each trainer id, and who is overdue.
class Roster {
 public:
  // A trainer id.
  struct Seat {
    // Its attachment is in no round yet, is in the present one, or was in one that is over.
    enum Standing { kFresh, kMember, kDismissed };

    Standing standing = kFresh;
    StreamId stream = 0;
    uint64_t instance = 0;
    uint64_t attachment = 0;
    uint64_t incarnation = 0;
    // How often it has joined again during the job.
    uint64_t returns = 0;
    std::string peer;
    // From its Join.
    std::string address;
    absl::Duration timeout = absl::InfiniteDuration();
    absl::Time last_heard;
    absl::Time last_sent;
    // It has had a part in the round, so its failure is the job's.
    bool bound = false;
    // Why it is empty, if that is known.
    std::string remark;
    std::optional<uint64_t> last_step;
    bool said_goodbye = false;
    // Another process that asks for the id, and since when.
    uint64_t rival = 0;
    absl::Time rival_since;
    // As in v1::TrainerStatus.
    uint64_t resident_bytes = 0;
    uint64_t sent_bytes = 0;
    uint64_t received_bytes = 0;
  };

  Roster(uint32_t trainers, absl::Duration timeout, absl::Time now);

  // Fails when too many streams are waiting to join.
  absl::Status Open(absl::Time now, StreamId stream, std::string peer);
  bool IsOpen(StreamId stream) const { return streams_.contains(stream); }
  std::optional<uint32_t> TrainerOn(StreamId stream) const;
  // "trainer 1 (10.0.0.5:4711)", or just the address before it has joined.
  std::string Describe(StreamId stream) const;
  void Remove(absl::Time now, StreamId stream);

  struct Seating {
    // The trainer's older stream, or 0.
    StreamId replaced = 0;
    // It is another process or attachment than the seat had.
    bool fresh = false;
  };
  absl::StatusOr<Seating> Claim(absl::Time now, StreamId stream, const v1::Join& join);
  // As in Roll. Unless `connected`, a trainer whose stream has broken counts too.
  uint64_t Members(bool connected) const;

  // The shortest among the pserver and its trainers.
  absl::Duration timeout() const;
  size_t seated() const;
  bool AnyHasFinished() const;
  std::vector<StreamId> Streams() const;
  // The streams that have not joined in time.
  std::vector<StreamId> Loiterers(absl::Time now) const;
  // Names the trainers that have been absent or silent for too long; empty if there are none.
  std::string Overdue(absl::Time now) const;
  bool IsOverdue(absl::Time now, const Seat& seat) const {
    return !seat.last_step && now - seat.last_heard > timeout();
  }

  std::vector<Seat>& seats() { return seats_; }
  const std::vector<Seat>& seats() const { return seats_; }

 private:
  struct Connection {
    std::string peer;
    absl::Time opened;
    std::optional<uint32_t> trainer;
  };

  // Whether a newcomer may have a seat that has a stream.
  absl::Status Challenge(absl::Time now, const v1::Join& join);

  const absl::Duration own_timeout_;
  std::vector<Seat> seats_;
  std::map<StreamId, Connection> streams_;
};

}  // namespace gradwire::pserver
