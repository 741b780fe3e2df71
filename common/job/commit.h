#pragma once

#include "proto/internal/step.pb.h"

namespace gradwire {

// Whether a commit brings gradients, and does not only wait for the present values.
inline bool Works(const wire::Commit& commit) {
  return !commit.has_refresh() && commit.activity() == wire::ACTIVITY_WORKING;
}

}  // namespace gradwire
