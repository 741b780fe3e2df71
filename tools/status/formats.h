// A job's status for people, for programs and for Prometheus. docs/monitoring.md has each.

#pragma once

#include "tools/status/survey.h"

namespace gradwire {

// Each ends with a new line.
std::string AsText(const JobStatus& job);
std::string AsJson(const JobStatus& job);
std::string AsMetrics(const JobStatus& job);

}  // namespace gradwire
