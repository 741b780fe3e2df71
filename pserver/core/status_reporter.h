// What a pserver tells its operators about a job.

#pragma once

#include "proto/status.pb.h"
#include "pserver/core/lobby.h"
#include "pserver/core/replica.h"
#include "pserver/core/straggler_detector.h"

namespace gradwire::pserver {

// One Server's state at a moment.
struct JobState {
  absl::Time now;
  v1::PserverStatus::State state;
  const Membership& members;
  const Lobby& lobby;
  // The value of --slices, or 0, and what the replica has yet to fetch.
  uint32_t slices;
  uint64_t pieces_left;
  const StragglerDetector& stragglers;
  // It is null until a view has begun, and while a new one is loading.
  const Replica* replica;
};

// Fills in all but what only the process knows.
v1::PserverStatus StatusOf(const JobState& job);

struct Holdup {
  // Completes "waiting for", as in "trainers 1, 2 to join". It is empty if nobody is awaited.
  std::string awaited;
  // The trainers that are waiting too.
  std::vector<uint32_t> waiting;
};
Holdup FindHoldup(const JobState& job);

// "the job finished after 7 steps", with the rows that the replica holds.
std::string DescribeEnd(const Replica& replica, bool stopped);

}  // namespace gradwire::pserver
