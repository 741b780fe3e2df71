#pragma once

#include <string>

#include "trainer/executor/schedule.h"

namespace gradwire {

// A line of JSON for each of the schedule's instructions that has been timed. docs/tuning.md lists
// the fields.
std::string FormatProfile(const Schedule& schedule);

}  // namespace gradwire
