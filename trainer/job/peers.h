#pragma once

#include "collective/communicator.h"
#include "trainer/job/train.h"

namespace gradwire {

// The other trainers of a round, for the sums of batch normalization. When one of them is lost, the
// pservers' word counts: it may come back, and then the error IsRoundOver.
class Peers {
 public:
  // `request` must outlive it.
  explicit Peers(const TrainRequest& request) : request_(request) {}

  // `start` starts a store that has this trainer's address, and that must outlive every further
  // call.
  using StartStore = std::function<absl::StatusOr<ParameterStore*>(const std::string& address)>;
  absl::Status Connect(const StartStore& start);

  absl::Status AllReduce(absl::Span<double> values, int64_t step) const;

 private:
  // Waits for the pservers to say what has become of the round. If they see nothing amiss, only the
  // way between two trainers has broken.
  absl::Status Verdict(const absl::Status& otherwise) const;

  const TrainRequest& request_;
  ParameterStore* store_ = nullptr;
  std::unique_ptr<collective::Communicator> communicator_;
};

}  // namespace gradwire
