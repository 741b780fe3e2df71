#pragma once

#include "collective/communicator.h"
#include "trainer/client/worker.h"
#include "trainer/job/train.h"

namespace gradwire {

// The other trainers of a view, for the sums of batch normalization. When one of them is lost, the
// pservers' word counts: it may come back, and then the error's outcome is kViewEnded.
class Peers {
 public:
  // `request` must outlive it.
  explicit Peers(const TrainRequest& request) : request_(request) {}

  // `start` starts a Worker that has this trainer's address, and that must outlive every further
  // call.
  using StartWorker = std::function<absl::StatusOr<Worker*>(const std::string& address)>;
  absl::Status Connect(const StartWorker& start);

  absl::Status AllReduce(absl::Span<double> values, int64_t step) const;

 private:
  // Waits for the pservers to say what has become of the view. If they see nothing amiss, only the
  // way between two trainers has broken.
  absl::Status Verdict(const absl::Status& otherwise) const;

  const TrainRequest& request_;
  ParameterStore* store_ = nullptr;
  std::unique_ptr<collective::Communicator> communicator_;
};

}  // namespace gradwire
