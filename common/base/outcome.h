// The ways in which a process's part in a job can end that its callers must tell apart. Such an
// outcome rides on an absl::Status beside the code and the message, which are only for people.

#pragma once

#include "absl/status/status.h"

namespace gradwire {

enum class Outcome : uint8_t {
  // The status is OK, or an error like any other.
  kNone,
  // The ClusterView has ended, as when a process was restarted. The job goes on in another view.
  kViewEnded,
  // A newer process has taken this trainer's id.
  kReplaced,
  // A pserver is exiting, which fails the job unless its partitions have other replicas.
  kPserverLeft,
  // Another process has failed the job, and this one only repeats the cause.
  kPeerFailed,
  // The job has come to its end without this process.
  kJobAlreadyFinished,
  // A process that this launcher has started has failed, and its log says why.
  kChildFailed,
  // The job goes on without this trainer, which has asked to leave or has been told to.
  kLeft,
};

// An error that carries `outcome`, which is not kNone.
absl::Status StatusWith(Outcome outcome, absl::string_view message);

// Annotate keeps a status's outcome.
Outcome OutcomeOf(const absl::Status& status);

// The status of a process that stops because of `cause`, which happened elsewhere.
absl::Status PeerFailed(absl::string_view cause);

}  // namespace gradwire
