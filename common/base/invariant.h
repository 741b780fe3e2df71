#pragma once

#include "absl/status/status.h"

// For a state machine's CheckInvariants, which the simulator calls after every event. It returns an
// error that quotes the condition if that is false.
#define GW_INVARIANT(condition) \
  if (!(condition)) return absl::InternalError(__FILE__ ": expected " #condition)
