// A script's own state in a checkpoint, such as its scheduler's. Each trainer has a file of one
// page.

#pragma once

#include "common/checkpoint/folder.h"

namespace gradwire {

// `writer` tells this process from any other that may write the same file.
absl::Status WriteScriptState(const CheckpointFolder& folder, CheckpointName name, uint32_t trainer,
                              uint64_t writer, absl::string_view state);
// Enters the trainer's file in the manifest of its checkpoint, if the trainer has written one.
absl::Status AddScriptState(const CheckpointFolder& folder, uint32_t trainer,
                            v1::Manifest& manifest);
// Returns nothing if the checkpoint has no state of that trainer.
absl::StatusOr<std::optional<std::string>> ReadScriptState(const CheckpointFolder& folder,
                                                           CheckpointName name, uint32_t trainer);

}  // namespace gradwire
