#pragma once

#include <map>
#include <string>

#include "common/base/mutex.h"
#include "common/transport/access.h"

namespace gradwire {

// Admits a server's calls, and keeps count of the callers that it or the Listener has refused.
// It is thread-safe, and internal to the Transport.
class Gate {
 public:
  struct Caller {
    std::string address;
    std::string method;
    std::string authorization;
    // The caller has shown a valid certificate.
    bool certified = false;
  };

  explicit Gate(const Access& access) : access_(access) {}

  // Lets one call in that shows the ticket of a handshake.
  void Expect(const std::string& ticket);
  // Returns OK, UNAUTHENTICATED, or FAILED_PRECONDITION for a caller of another release.
  absl::Status Admit(const Caller& caller);
  // Counts the refusal, and logs it unless another has been logged lately.
  void Refuse(const std::string& peer, const absl::Status& reason);

  uint64_t refusals() const;

 private:
  bool Redeem(const std::string& ticket);

  const Access& access_;
  mutable Mutex mutex_;
  // Maps each unused ticket to the time at which it expires.
  std::map<std::string, double> tickets_ ABSL_GUARDED_BY(mutex_);
  uint64_t refusals_ ABSL_GUARDED_BY(mutex_) = 0;
  double next_log_ ABSL_GUARDED_BY(mutex_) = 0;
};

}  // namespace gradwire
