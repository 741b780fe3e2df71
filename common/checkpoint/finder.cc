#include "common/checkpoint/finder.h"

namespace gradwire {

absl::StatusOr<std::optional<v1::Manifest>> CheckpointFinder::Newest() {
  GW_ASSIGN_OR_RETURN(const std::vector<CheckpointName> names, folder_.Published());
  for (const CheckpointName name : names) {
    if (damaged_.contains(name)) continue;
    absl::StatusOr<v1::Manifest> manifest = folder_.ReadManifest(name);
    if (manifest.ok()) return *std::move(manifest);
    if (!absl::IsDataLoss(manifest.status())) return manifest.status();
    Reject(name, manifest.status());
  }
  if (names.empty()) return std::nullopt;
  return Refused("every checkpoint in ", folder_.path(), " is damaged: ", first_damage_);
}

void CheckpointFinder::Reject(CheckpointName name, const absl::Status& damage) {
  if (damaged_.empty()) first_damage_ = std::string(damage.message());
  damaged_.insert(name);
  warn_(absl::StrCat("the checkpoint of step ", name.step,
                     " is damaged, and is passed over: ", damage.message()));
}

}  // namespace gradwire
