#include "common/checkpoint/finder.h"

#include <algorithm>

#include "absl/strings/match.h"

namespace gradwire {

absl::StatusOr<std::optional<CheckpointName>> CheckpointFinder::NewestWithin(
    CheckpointName home) const {
  const auto damaged = first_damaged_.find(home);
  if (damaged == first_damaged_.end()) return home;
  GW_ASSIGN_OR_RETURN(const std::vector<CheckpointName> ancestors, folder_.Within(home));
  for (const CheckpointName name : ancestors) {
    if (name < damaged->second) return name;
  }
  return std::nullopt;
}

absl::StatusOr<std::optional<v1::Manifest>> CheckpointFinder::Newest() {
  while (true) {
    GW_ASSIGN_OR_RETURN(const std::vector<CheckpointName> homes, folder_.Published());
    std::erase_if(first_damaged_,
                  [&](const auto& entry) { return std::ranges::count(homes, entry.first) == 0; });
    if (homes.empty()) return std::nullopt;
    std::optional<v1::CheckpointId> newest;
    for (const CheckpointName home : homes) {
      GW_ASSIGN_OR_RETURN(const std::optional<CheckpointName> name, NewestWithin(home));
      // Of equals, the last is the one in its own folder.
      if (name && !(newest && *name < NameOf(*newest))) newest = IdOf(*name, home);
    }
    if (!newest)
      return Refused("every checkpoint in ", folder_.path(), " is damaged: ", first_damage_);
    absl::StatusOr<v1::Manifest> manifest = folder_.ReadManifest(*newest);
    if (manifest.ok()) return *std::move(manifest);
    if (!absl::IsDataLoss(manifest.status())) return manifest.status();
    Reject(*newest, NameOf(*newest), manifest.status());
  }
}

void CheckpointFinder::Reject(const v1::Manifest& manifest, const absl::Status& damage) {
  const auto culprit = std::ranges::find_if(manifest.ancestors(), [&](const v1::Ancestor& each) {
    // A pserver may have another path to the same folder.
    const std::string prefix = folder_.PrefixOf(IdOf(NameOf(each), HomeOf(manifest)));
    return absl::StrContains(damage.message(), prefix.substr(folder_.path().size()));
  });
  Reject(IdOf(NameOf(manifest), HomeOf(manifest)),
         culprit == manifest.ancestors().end() ? NameOf(manifest) : NameOf(*culprit), damage);
}

void CheckpointFinder::Reject(const v1::CheckpointId& id, CheckpointName culprit,
                              const absl::Status& damage) {
  const CheckpointName home = NameOf(id.has_within() ? id.within() : id);
  // A running job removes old checkpoints while others read them, which is no damage.
  if (!folder_.IsPublished(home).value_or(true)) return;
  if (first_damaged_.empty()) first_damage_ = std::string(damage.message());
  first_damaged_[home] = culprit;
  warn_(absl::StrCat("the checkpoint of step ", id.step(),
                     " is damaged, and is passed over: ", damage.message()));
}

std::set<CheckpointName> CheckpointFinder::damaged() const {
  std::set<CheckpointName> homes;
  for (const auto& [home, first] : first_damaged_) homes.insert(home);
  return homes;
}

}  // namespace gradwire
