#pragma once

#include "common/collective/communicator.h"
#include "trainer/job/train.h"

namespace gradwire {

// The other trainers of a job, for the sums of batch normalization.
class Peers {
 public:
  // `request` must outlive it.
  explicit Peers(const TrainRequest& request) : request_(request) {}

  // `exchange` publishes this trainer's address, and returns every trainer's.
  absl::Status Connect(decltype(collective::Options::exchange) exchange);

  // Another trainer's failure comes back as an Echo.
  absl::Status AllReduce(absl::Span<double> values, int64_t step) const;

 private:
  const TrainRequest& request_;
  std::unique_ptr<collective::Communicator> communicator_;
};

}  // namespace gradwire
