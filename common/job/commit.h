#pragma once

#include "common/base/status.h"
#include "common/plan/limits.h"
#include "proto/internal/step.pb.h"

namespace gradwire {

// Whether a commit brings gradients, and does not only wait for the others or for new values.
inline bool Works(const wire::Commit& commit) {
  return !commit.has_refresh() && !commit.meeting() && commit.activity() == wire::ACTIVITY_WORKING;
}

// Whether a commit adds one to the steps, unless its round is postponed.
inline bool AddsStep(const wire::Commit& commit) { return Works(commit) && !commit.continues(); }

// Whether a commit that works needs the merged gradient's norm.
inline bool Measures(const wire::Commit& commit) {
  return commit.measure() || commit.hyperparameters().clip_norm() > 0;
}

inline absl::Status CheckNote(absl::string_view note) {
  if (note.size() <= kMaxNoteBytes) return absl::OkStatus();
  return Invalid("a note has ", kMaxNoteBytes, " bytes at most, and not ", note.size());
}

}  // namespace gradwire
