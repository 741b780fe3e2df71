#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "absl/time/time.h"
#include "common/rpc/frame.h"
#include "proto/pserver.pb.h"

namespace gradwire::pserver {

// Who is connected, who holds each trainer id, and who is overdue.
class Roster {
 public:
  // A trainer id.
  struct Seat {
    StreamId stream = 0;
    uint64_t instance = 0;
    uint64_t incarnation = 0;
    // How often it has joined again during the job.
    uint64_t returns = 0;
    std::string peer;
    // From its Join.
    std::string address;
    absl::Duration timeout = absl::InfiniteDuration();
    absl::Time last_heard;
    absl::Time last_sent;
    // Its process has had a part in the weights, so no other can take its place.
    bool bound = false;
    // Why it is empty, if that is known.
    std::string remark;
    std::optional<uint64_t> last_step;
    bool said_goodbye = false;
  };

  Roster(uint32_t trainers, absl::Duration timeout, absl::Time now);

  // Fails when too many streams are waiting to join.
  absl::Status Open(absl::Time now, StreamId stream, std::string peer);
  bool IsOpen(StreamId stream) const { return streams_.contains(stream); }
  std::optional<uint32_t> TrainerOn(StreamId stream) const;
  // "trainer 1 (10.0.0.5:4711)", or just the address before it has joined.
  std::string Describe(StreamId stream) const;
  void Remove(absl::Time now, StreamId stream);

  // Seats a trainer, and returns the older stream of the same process that this one replaces, or 0.
  absl::StatusOr<StreamId> Claim(absl::Time now, StreamId stream, const v1::Join& join);

  // The shortest among the pserver and its trainers.
  absl::Duration timeout() const;
  size_t seated() const;
  std::vector<StreamId> Streams() const;
  // The streams that have not joined in time.
  std::vector<StreamId> Loiterers(absl::Time now) const;
  // Names the trainers that have been absent or silent for too long; empty if there are none.
  std::string Overdue(absl::Time now) const;

  std::vector<Seat>& seats() { return seats_; }

 private:
  struct Connection {
    std::string peer;
    absl::Time opened;
    std::optional<uint32_t> trainer;
  };

  const absl::Duration own_timeout_;
  std::vector<Seat> seats_;
  std::map<StreamId, Connection> streams_;
};

}  // namespace gradwire::pserver
