// The files that each trainer adds to a checkpoint. One has a script's own state, such as its
// scheduler's, as the payloads of its pages. The other has the local state of the trainer's store:
// the errors that its compression carries, and in mode geo its own model.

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
absl::Status WriteLocalState(const CheckpointFolder& folder, CheckpointName name, uint32_t trainer,
                             uint64_t writer, const PageSource& pages);

// Enters the files that the trainer has written in the manifest of their checkpoint.
absl::Status AddTrainerFiles(const CheckpointFolder& folder, uint32_t trainer,
                             v1::Manifest& manifest);
// Returns nothing if the checkpoint has no state of that trainer. The result shares the file's
// memory.
absl::StatusOr<std::optional<Payload>> ReadScriptState(const CheckpointFolder& folder,
                                                       const v1::Manifest& manifest,
                                                       uint32_t trainer);
// Returns null if the checkpoint has no local state of that trainer. Each page of a tensor has a
// payload that fits it.
PageSource ReadLocalState(const CheckpointFolder& folder, const v1::Manifest& manifest,
                          uint32_t trainer);
// Reads all of these files, and returns DATA_LOSS if one is damaged.
absl::Status CheckTrainerFiles(const CheckpointFolder& folder, const v1::Manifest& manifest);

}  // namespace gradwire
