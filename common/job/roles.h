// A process's place in its job: from its flags, or else Gradwire's variables, or else Paddle's.

#pragma once

#include <optional>
#include <string>
#include <vector>

#include "absl/time/time.h"
#include "common/base/status.h"

namespace gradwire {

enum class Role { kUnknown, kPserver, kTrainer };

// From TRAINING_ROLE.
absl::StatusOr<Role> ReadRole();

// Counts the pservers among `endpoints` that run on the machine of the calling one, which is at
// `own`. Endpoints that only share the host of a proxy do not count.
int PserversOnThisMachine(const std::vector<std::string>& endpoints, const std::string& own);

// Its functions fill in what is not set.
struct JobPosition {
  absl::Status ReadEndpoints();
  // The id and the number of trainers.
  absl::Status ReadRanks();
  // All of it, for a trainer. With no endpoints afterwards, it trains alone. In an `elastic` job a
  // trainer's id may be beyond the number with which the job began.
  absl::Status ResolveTrainer(bool elastic = false);
  // The endpoints and the number of trainers, and which of the endpoints the pserver is.
  absl::Status ReadPserver(std::string& current_endpoint);

  std::optional<std::vector<std::string>> endpoints;
  std::optional<int> trainer_id;
  std::optional<int> trainers;
  std::optional<absl::Duration> timeout;
};

}  // namespace gradwire
