#pragma once

#include <optional>
#include <string>

#include "absl/time/time.h"
#include "proto/internal/pserver.pb.h"

namespace gradwire {

// A trainer's tie to one copy of one shard, over one stream after another.
struct Link {
  enum State { kWaiting, kJoining, kWelcomed, kStarted, kClosed };

  // What lasts as long as one attachment.
  struct Standing {
    // From the last Welcome, or 0.
    uint64_t boot_id = 0;
    uint64_t incarnation = 0;
    v1::Roll roll;
    bool started = false;
    // The last step whose totals it has sent.
    uint64_t completed = 0;
    // Of a spare: the members of the round that the trainer waits for, and a Started that has come.
    uint64_t awaited = 0;
    std::optional<v1::Started> offer;
    bool done = false;
  };

  bool connected() const { return state != kWaiting && state != kClosed; }
  // Its streams have kept breaking for this long.
  bool flapping(absl::Time now, absl::Duration time) const {
    return breaks >= 3 && now - first_break > time && !connected();
  }
  // Its stream is gone, and another is to be opened.
  void Retry(absl::Time now, absl::Duration timeout);
  // Why the trainer should give up, with `name` for the pserver. Empty if it should not.
  std::string Overdue(absl::Time now, absl::Duration timeout, const std::string& name) const;

  uint32_t shard = 0;
  uint32_t copy = 0;
  uint32_t pserver = 0;
  State state = kWaiting;
  uint64_t attachment = 1;
  Standing standing;
  // It has no part in the steps.
  bool spare = false;
  // The last stream got no Welcome.
  bool unreachable = false;
  bool ever_welcomed = false;
  absl::Duration pserver_timeout = absl::InfiniteDuration();

  absl::Time last_heard;
  absl::Time last_sent;
  absl::Time retry_at;
  absl::Duration back_off;
  std::string last_error;
  absl::Time opened;
  // The streams that have broken since the link last got anywhere, and when the first did.
  int breaks = 0;
  absl::Time first_break;
};

}  // namespace gradwire
