// A script's own state in a checkpoint, such as its scheduler's. Each trainer has a file, whose
// pages' payloads are that state, one after another.

#pragma once

#include "common/checkpoint/folder.h"

namespace gradwire {

// `writer` tells this process from any other that may write the same file.
absl::Status WriteScriptState(const CheckpointFolder& folder, CheckpointName name, uint32_t trainer,
                              uint64_t writer, absl::string_view state);
// Gives the checkpoint `name` a copy of the newest state that the trainer has saved before it,
// unless it has one of its own. Only the checkpoints of its generation count, finished or not, and
// the one from which that generation began, if there is such an `origin`.
absl::Status CarryScriptState(const CheckpointFolder& folder, CheckpointName name,
                              const v1::CheckpointId* origin, uint32_t trainer, uint64_t writer);
// Enters the trainer's file in the manifest of its checkpoint, if the trainer has written one.
absl::Status AddScriptState(const CheckpointFolder& folder, uint32_t trainer,
                            v1::Manifest& manifest);
// Returns nothing if the checkpoint has no state of that trainer. The result shares the file's
// memory.
absl::StatusOr<std::optional<Payload>> ReadScriptState(const CheckpointFolder& folder,
                                                       const v1::Manifest& manifest,
                                                       uint32_t trainer);

}  // namespace gradwire
