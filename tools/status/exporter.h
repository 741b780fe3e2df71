#pragma once

#include <functional>
#include <string>

#include "common/transport/access.h"

namespace gradwire {

// Answers GET /metrics with what `metrics` returns, to those whom `access` admits. It returns only
// an error. `metrics` is called from several threads.
absl::Status ServeMetrics(const Endpoint& endpoint, const Access& access,
                          const std::function<std::string()>& metrics);

}  // namespace gradwire
