#pragma once

#include <algorithm>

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

// Whether a commit may contribute to a block. Only an exchange of mode geo leaves single blocks
// out.
inline bool Covers(const wire::Commit& commit, uint32_t block_id) {
  return !commit.has_exchange() || std::ranges::binary_search(commit.exchange().blocks(), block_id);
}

inline absl::Status CheckNote(absl::string_view note) {
  if (note.size() <= kMaxNoteBytes) return absl::OkStatus();
  return Invalid("a note has ", kMaxNoteBytes, " bytes at most, and not ", note.size());
}

}  // namespace gradwire
