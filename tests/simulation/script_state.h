// The state of a simulated script, which is the number of steps that it has made.

#pragma once

#include "trainer/client/worker.h"

namespace gradwire::simulation {

inline absl::Status SaveSteps(Worker& worker, uint64_t steps) {
  return worker.checkpointer().SaveScript(worker.counts().steps, absl::StrCat(steps));
}

inline bool HoldsSteps(const std::optional<Payload>& state, uint64_t steps) {
  std::string text(state ? state->size() : 0, 0);
  if (state) PayloadReader(*state).CopyTo(text.data(), text.size());
  return text == absl::StrCat(steps);
}

}  // namespace gradwire::simulation
