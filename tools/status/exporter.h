#pragma once

#include <functional>
#include <string>

#include "common/transport/access.h"

namespace gradwire {

// Answers GET /metrics with what `metrics` returns, to those whom `access` admits. Beyond loopback
// a token means TLS, even with --plaintext, since Prometheus would send it as it is. It returns
// only an error. `metrics` is called from several threads.
absl::Status ServeMetrics(Endpoint endpoint, const Access& access,
                          const std::function<std::string()>& metrics);

}  // namespace gradwire
