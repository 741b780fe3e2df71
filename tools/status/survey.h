#pragma once

#include <string>
#include <vector>

#include "common/transport/access.h"
#include "proto/status.pb.h"

namespace gradwire {

// A job, as all of its pservers together see it.
struct JobStatus {
  struct Pserver {
    // Its own word if it has answered, and else its position among those that were asked.
    uint32_t id = 0;
    std::string endpoint;
    // If it has not answered, the rest is empty.
    absl::Status error;
    v1::PserverStatus own;
    uint64_t received_bytes = 0;
    uint64_t sent_bytes = 0;
  };

  v1::ViewStatus view;
  std::vector<Pserver> pservers;
  // The traffic is with all pservers. Of those that others wait for, only the ones that have
  // stopped are `awaited`, if there are any, since the rest may be waiting for them in turn.
  std::vector<v1::TrainerStatus> trainers;
};

// A live trainer is heard every second.
inline bool IsSilent(const v1::TrainerStatus& trainer) {
  return trainer.state() == v1::TrainerStatus::CONNECTED && trainer.silent_seconds() > 3;
}

// Asks all the pservers at once.
JobStatus Survey(const std::vector<std::string>& endpoints, const Access& access,
                 absl::Duration timeout);

// Returns OK for each pserver that answers, even with a refusal, and an error for each other one.
std::vector<absl::Status> ProbeLiveness(const std::vector<std::string>& endpoints,
                                        const Access& access, absl::Duration timeout);

}  // namespace gradwire
