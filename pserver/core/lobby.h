#pragma once

#include <map>

#include "common/job/roster.h"
#include "pserver/core/membership.h"

namespace gradwire::pserver {

// What one replica has been asked to change about the roster: the trainers that wait to join, and
// the wishes of `gradwire resize`. It decides nothing, and only describes them for the lead. A new
// roster gets an empty one, so whoever has not had their way must ask again.
class Lobby {
 public:
  // A trainer that has joined, and is not in the roster.
  struct Candidate {
    StreamId stream = 0;
    std::string peer;
    absl::Time last_heard;
    absl::Time last_sent;
  };

  // Returns an id for a trainer that has none, and keeps it for that trainer until the timeout.
  // Until the job `has_begun`, that may be an id of the roster that nobody has come for.
  uint32_t OfferId(absl::Time now, const Membership& members, bool has_begun);
  // An error if the job cannot take in one more trainer.
  absl::Status CheckRoom(const wire::Join& join, const Membership& members) const;

  // Takes a request that CheckResize has passed. It marks the members that are to go.
  void Take(absl::Time now, const wire::Resize& request, Membership& members,
            wire::ResizeAnswer& answer);
  // `steps_go_on` says whether the view can reach a pause without the trainers that are lost.
  wire::Changes Describe(const Membership& members, bool steps_go_on) const;

  // By id.
  std::map<uint32_t, Candidate> candidates;

 private:
  // When each id was offered.
  std::map<uint32_t, absl::Time> offers_;
  Pservers pservers_;
};

// Sets the answer's refusal if the job cannot do what is asked. `keeps_gradient` says that its
// script reads the merged gradient after each step.
void CheckResize(const wire::Resize& request, const wire::Join& job, bool keeps_gradient,
                 wire::ResizeAnswer& answer);

}  // namespace gradwire::pserver
