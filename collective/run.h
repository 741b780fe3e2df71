#pragma once

#include <atomic>
#include <optional>

#include "collective/hub.h"
#include "collective/transfer.h"

namespace gradwire::collective {

// The call at the head of a channel, and what this member knows of the others' part in it. Members
// are named by their position.
struct Run {
  // Returns whether the hub announces the other members to this one.
  bool follows_hub() const { return HasHub(announces.size()) && me != kHub; }
  // Returns whether the call is known to be held up by the member.
  bool Lacks(int member) const;
  // Returns whether it needs a message from the member itself.
  bool Awaits(int member) const;
  bool AwaitsAnyone() const;
  // Lists the call of each member of which anything is known, for an error.
  std::string WhoDidWhat() const;

  // Takes an Announce or a Summary. An error means that the member broke the protocol.
  absl::Status TakeAnnouncement(int member, wire::PeerMessage& message, Payload payload);
  // Returns what keeps the call from completing while a stream uses its memory or `bytes`.
  std::shared_ptr<const void> NewLoan(const Payload& bytes = {}) const;

  std::shared_ptr<Operation> operation;
  int me = 0;
  // These are by member. The parts are the eager payloads, and a hub's is this member's result.
  Announcements announces;
  std::vector<Payload> parts;
  std::unique_ptr<Transfer> transfer;
  absl::StatusOr<Result> result = Result();
  // Counts the loans that streams still hold.
  std::shared_ptr<std::atomic<int>> loans = std::make_shared<std::atomic<int>>(0);
  std::optional<absl::Time> awaited_since;
  // A hub first had a tick during the call at this time, and has since told the others of this many
  // announcements.
  std::optional<absl::Time> first_tick;
  size_t summarized = 0;
  bool has_all_from_hub = false;
  // This member has told the hub of one that is gone.
  bool has_alerted_hub = false;
  bool ended = false;
};

}  // namespace gradwire::collective
