#include "trainer/client/link.h"

#include "absl/strings/str_cat.h"
#include "common/plan/limits.h"

namespace gradwire {

void Link::Retry(absl::Time now, absl::Duration timeout) {
  unreachable = state == kJoining;
  if (!unreachable && breaks++ == 0) {
    first_break = now;
    back_off = absl::ZeroDuration();
  }
  state = kWaiting;
  retry_at = now + back_off;
  back_off = std::min({2 * back_off + absl::Milliseconds(5), absl::Milliseconds(250),
                       timeout / (2 * kHeartbeatsPerTimeout)});
}

std::string Link::Overdue(absl::Time now, absl::Duration timeout, const std::string& name) const {
  const bool flaps = flapping(now, timeout);
  if (!flaps && now - last_heard <= timeout) return "";
  const std::string time = absl::FormatDuration(timeout);
  const std::string cause = last_error.empty() ? "" : absl::StrCat(" (", last_error, ")");
  if (flaps)
    return absl::StrCat("the stream to ", name, " broke ", breaks, " times with no progress",
                        cause);
  if (!ever_welcomed) return absl::StrCat(name, " did not answer within ", time, cause);
  if (last_error.empty()) return absl::StrCat(name, " has been silent for ", time);
  return absl::StrCat(name, " disconnected and did not return within ", time, cause);
}

}  // namespace gradwire
