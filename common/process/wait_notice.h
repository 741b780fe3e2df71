#pragma once

#include <optional>
#include <string>

#include "absl/time/time.h"

namespace gradwire {

// Trainers and pservers send each other a heartbeat at least this often, whatever the timeout, so
// that one which has fallen silent is soon noticed.
inline constexpr absl::Duration kLongestHeartbeatInterval = absl::Seconds(1);
inline constexpr absl::Duration kNoticeableSilence = absl::Milliseconds(1500);

// Decides when a process that waits should say so: after a few seconds, again if it comes to wait
// for something else, and otherwise once a minute.
class WaitNotice {
 public:
  static constexpr absl::Duration kDelay = absl::Seconds(3);

  // `awaited` completes "waiting for", or is empty while the process waits for nothing. A change of
  // `progress` begins a new wait. Returns the line to show, if one is due.
  std::optional<std::string> Update(absl::Time now, const std::string& awaited,
                                    uint64_t progress = 0);

 private:
  std::optional<absl::Time> since_;
  uint64_t progress_ = 0;
  std::string said_;
  absl::Time said_at_ = absl::InfinitePast();
};

}  // namespace gradwire
