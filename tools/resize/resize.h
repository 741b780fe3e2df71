// The client that changes a running job's size, as `gradwire resize` does.

#pragma once

#include <functional>
#include <optional>

#include "common/job/roster.h"
#include "common/transport/transport.h"

namespace gradwire {

struct JobSize {
  std::optional<int> trainers;
  // That many of the first endpoints are to be the job's pservers.
  std::optional<int> pservers;
  // The ids of trainers that are dead for good.
  std::vector<uint32_t> lost;
};

// A pserver forgets a request when the roster changes, so a Resizer asks again until it sees the
// size that it wants. A call that fails with kViewEnded has been refused, but a restart of the job
// from its checkpoint would do.
class Resizer {
 public:
  // `endpoints` has the job's pservers and those that are to be added. Each call takes `timeout` at
  // most. `obstacle` is polled while it waits, and an error from that ends the call.
  Resizer(std::vector<std::string> endpoints, Access access, absl::Duration timeout,
          std::function<absl::Status()> obstacle);

  // Asks whether the job could take this size, and changes nothing.
  absl::Status Check(const JobSize& size);
  // Returns the roster once the job trains at this size. Of the endpoints, `prefer_live` takes
  // those that answer before the others.
  absl::StatusOr<wire::Roster> Change(const JobSize& size, bool prefer_live);

 private:
  struct Pserver {
    std::string endpoint;
    StreamId stream = 0;
    // The last poll's answer, or why there was none.
    absl::StatusOr<wire::ResizeAnswer> answer = absl::UnavailableError("it has not been asked");
    std::optional<uint32_t> id;
  };

  // Sends `request` to `addressee`, or to all if that is null, and asks the others for their state.
  // An error means that asking again is of no use.
  absl::Status Poll(const wire::Resize& request, const Pserver* addressee);
  // The pserver that has the newest roster and is in it, and if possible trains. It may be null.
  const Pserver* Speaker() const;
  // The pservers that the job is to have, or UNAVAILABLE while the id of one is not known.
  absl::StatusOr<Pservers> Wanted(int count, const wire::Layout& present, bool prefer_live) const;
  // Asks the job to give up those of the trainers that it still has. It is OK once there are none.
  absl::Status GiveUp(const std::vector<uint32_t>& lost, const wire::Roster& roster);
  // Calls `step` after each poll until it returns anything but UNAVAILABLE, whose message says what
  // is being waited for.
  absl::Status Repeat(absl::FunctionRef<absl::Status(const Pserver& speaker)> step);

  std::vector<Pserver> pservers_;
  const absl::Duration timeout_;
  const std::function<absl::Status()> obstacle_;
  Transport transport_;
  // What the next poll asks, and of whom.
  wire::Resize request_;
  const Pserver* addressee_ = nullptr;
  // When a pserver first said that it still hears from a trainer that is to be given up.
  std::optional<absl::Time> alive_since_;
};

}  // namespace gradwire
