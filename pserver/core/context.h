#pragma once

#include <map>

#include "pserver/core/admission.h"
#include "pserver/core/effects.h"
#include "pserver/storage/partition.h"

namespace gradwire::pserver {

// What the Host and the Servers of one process share.
struct Context {
  struct Signal {
    std::string name;
    absl::Time at;
  };

  const ServerOptions options;
  // The time of the event that is being handled, and its effects so far.
  absl::Time now;
  Effects effects;

  // The newest roster that the process has heard of.
  wire::Roster roster;
  // By slot: the partitions of the layout before, for as long as the roster has its handover.
  std::map<uint32_t, std::shared_ptr<Partition>> handed_over;
  // A Server sets this once nobody can need those partitions any more.
  bool handover_is_over = false;
  // A new roster has ended the last view, and the next has not begun.
  bool resizing = false;
  // The signal that has told the process to stop, for the Servers of a later layout.
  std::optional<Signal> signal;
  // Counts the Replicas that have been made, so that a late task of an old one is ignored.
  uint64_t replicas_made = 0;
  // The bytes of state that have been fetched from other pservers.
  uint64_t moved_bytes = 0;
};

}  // namespace gradwire::pserver
