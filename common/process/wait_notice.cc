#include "common/process/wait_notice.h"

#include <utility>

namespace gradwire {

std::optional<std::string> WaitNotice::Update(absl::Time now, const std::string& awaited,
                                              uint64_t progress) {
  if (std::exchange(progress_, progress) != progress || awaited.empty()) since_.reset();
  if (awaited.empty()) return std::nullopt;
  if (!since_) since_ = now;
  const absl::Duration pause = awaited == said_ ? absl::Minutes(1) : kDelay;
  if (now - *since_ < kDelay || now - said_at_ < pause) return std::nullopt;
  said_ = awaited;
  said_at_ = now;
  return "waiting for " + awaited;
}

}  // namespace gradwire
