#include "common/transport/gate.h"

#include "common/base/clock.h"
#include "common/base/report.h"
#include "common/transport/release.h"

namespace gradwire {
namespace {

// A client calls at once, unless it is stopped meanwhile.
constexpr double kTicketSeconds = 3600;
constexpr double kLogIntervalSeconds = 60;

}  // namespace

void Gate::Expect(const std::string& ticket) {
  const double now = MonotonicSeconds();
  MutexLock lock(mutex_);
  std::erase_if(tickets_, [now](const auto& entry) { return entry.second < now; });
  tickets_[ticket] = now + kTicketSeconds;
}

bool Gate::Redeem(const std::string& ticket) {
  MutexLock lock(mutex_);
  return tickets_.erase(ticket) > 0;
}

absl::Status Gate::Admit(const Caller& caller) {
  if (Redeem(caller.authorization)) return absl::OkStatus();
  absl::Status status = access_.Admit(caller.authorization, caller.certified);
  status.Update(CheckNotFirstReleaseClient(caller.method));
  if (!status.ok()) Refuse(caller.address, status);
  return status;
}

void Gate::Refuse(const std::string& peer, const absl::Status& reason) {
  {
    MutexLock lock(mutex_);
    ++refusals_;
    if (MonotonicSeconds() < next_log_) return;
    next_log_ = MonotonicSeconds() + kLogIntervalSeconds;
  }
  Log(absl::StrCat("refused a caller at ", peer, ": ", reason.message()));
}

uint64_t Gate::refusals() const {
  MutexLock lock(mutex_);
  return refusals_;
}

}  // namespace gradwire
