// A chain is a base, which is a checkpoint of the whole state, and the increments that follow it.
// An increment has all the tensors, and of the tables only what has changed since its parent.

#pragma once

#include "common/checkpoint/folder.h"

namespace gradwire {

// The manifests of a checkpoint's ancestors from the one at position `first` on, and then its own.
absl::StatusOr<std::vector<v1::Manifest>> ReadChain(const CheckpointFolder& folder,
                                                    const v1::Manifest& manifest, int first = 0);

// The pages that lead to the state of the chain's last checkpoint when they are applied in order.
// The rows' ages are counted up to that checkpoint, and rows that have expired by then come as
// removed. `wanted` is as for ReadPages.
PageSource ChainPages(const CheckpointFolder& folder, const std::vector<v1::Manifest>& chain,
                      const ExtentFilter& wanted = nullptr);
// The same for a checkpoint's whole chain.
PageSource ChainPages(const CheckpointFolder& folder, const v1::Manifest& manifest,
                      const ExtentFilter& wanted = nullptr);

// The checkpoint that one of `steps` should build on. There is none if a new base is due: when the
// increments have grown to twice their base, or too many.
std::optional<CheckpointName> ChooseParent(const CheckpointFolder& folder,
                                           const v1::TrainerProgram& trainer, uint64_t steps);

// Makes `manifest` an increment of `parent`, and links that one's files into its folder. False if
// it has had to copy them. NOT_FOUND or DATA_LOSS if a file of the chain is gone or has been cut
// short.
absl::StatusOr<bool> BuildOn(const CheckpointFolder& folder, CheckpointName parent,
                             v1::Manifest& manifest);

}  // namespace gradwire
