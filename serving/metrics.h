#pragma once

#include <array>
#include <map>

#include "serving/live_model.h"

namespace gradwire {

// What a server tells Prometheus. Thread-safe.
class ServingMetrics {
 public:
  void CountResponse(int status);
  // Counts an inference request that has succeeded.
  void CountInference(int64_t rows, double seconds);
  // Counts a checkpoint that was damaged, or could not be used for another reason.
  void CountFailedUpdate();

  std::string AsText(const LiveModel::Status& model) const;

 private:
  static constexpr std::array kSeconds = {0.0001, 0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01,
                                          0.025,  0.05,    0.1,    0.25,  1.0,    10.0};

  mutable Mutex mutex_;
  // By HTTP status.
  std::map<int, uint64_t> responses_ ABSL_GUARDED_BY(mutex_) = {{200, 0}};
  uint64_t rows_ ABSL_GUARDED_BY(mutex_) = 0;
  uint64_t failed_updates_ ABSL_GUARDED_BY(mutex_) = 0;
  // How many inferences have taken up to each of kSeconds and no less, and how many longer.
  std::array<uint64_t, kSeconds.size() + 1> inferences_ ABSL_GUARDED_BY(mutex_) = {};
  double seconds_ ABSL_GUARDED_BY(mutex_) = 0;
};

}  // namespace gradwire
