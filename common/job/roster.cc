#include "common/job/roster.h"

#include <algorithm>
#include <set>

#include "common/base/report.h"
#include "common/plan/limits.h"

namespace gradwire {
namespace {

absl::Status CheckIds(const char* role, const std::vector<uint32_t>& ids, size_t most) {
  if (ids.empty() || ids.size() > most)
    return Invalid("a job has from 1 to ", most, " ", role, "s");
  std::set<uint32_t> seen;
  for (const uint32_t id : ids) {
    if (id >= kMaxId) return Invalid("a ", role, "'s id must be below ", kMaxId);
    if (!seen.insert(id).second) return Invalid("two ", role, "s have the id ", id);
  }
  return absl::OkStatus();
}

absl::Status ValidateLayout(const wire::Layout& layout) {
  GW_RETURN_IF_ERROR(ValidatePservers(layout.pservers()));
  const uint32_t count = layout.pservers_size();
  if (layout.copies() < 1 || layout.copies() > count)
    return Invalid(Count(count, "pserver"), " cannot hold ", layout.copies(), " copies of a shard");
  const auto is_outside = [count](uint32_t owner) { return owner >= count; };
  if (std::ranges::any_of(layout.block_owners(), is_outside) ||
      std::ranges::any_of(layout.bucket_owners(), is_outside)) {
    return Invalid("a block or a bucket lies on no pserver");
  }
  return absl::OkStatus();
}

}  // namespace

wire::Roster FirstRoster(const std::vector<std::string>& endpoints, uint32_t trainers,
                         uint32_t copies) {
  wire::Roster roster;
  for (uint32_t id = 0; id < trainers; ++id) roster.add_trainers(id);
  roster.mutable_layout()->set_copies(copies);
  for (uint32_t id = 0; id < endpoints.size(); ++id) {
    wire::Layout::Pserver& pserver = *roster.mutable_layout()->add_pservers();
    pserver.set_id(id);
    pserver.set_endpoint(endpoints[id]);
  }
  return roster;
}

std::optional<uint32_t> RankOf(const wire::Roster& roster, uint32_t trainer) {
  const auto found = std::ranges::find(roster.trainers(), trainer);
  if (found == roster.trainers().end()) return std::nullopt;
  return found - roster.trainers().begin();
}

std::optional<uint32_t> PositionOf(const wire::Layout& layout, uint32_t pserver) {
  const auto found = std::ranges::find(layout.pservers(), pserver, &wire::Layout::Pserver::id);
  if (found == layout.pservers().end()) return std::nullopt;
  return found - layout.pservers().begin();
}

std::vector<std::string> EndpointsOf(const wire::Layout& layout) {
  std::vector<std::string> endpoints;
  for (const auto& pserver : layout.pservers()) endpoints.push_back(pserver.endpoint());
  return endpoints;
}

bool SamePservers(const Pservers& a, const Pservers& b) {
  return std::ranges::equal(a, b, {}, &wire::Layout::Pserver::id, &wire::Layout::Pserver::id);
}

std::string NameOf(const wire::Layout::Pserver& pserver) {
  return absl::StrCat("pserver ", pserver.id(), " (", Printable(pserver.endpoint()), ")");
}

absl::Status ValidatePservers(const Pservers& all) {
  std::vector<uint32_t> ids;
  for (const auto& pserver : all) {
    if (pserver.endpoint().size() > 512) return Invalid("a pserver's address is too long");
    ids.push_back(pserver.id());
  }
  return CheckIds("pserver", ids, kMaxPservers);
}

absl::Status ValidateRoster(const wire::Roster& roster) {
  GW_RETURN_IF_ERROR(
      CheckIds("trainer", {roster.trainers().begin(), roster.trainers().end()}, kMaxTrainers));
  if (roster.has_handover()) GW_RETURN_IF_ERROR(ValidateLayout(roster.handover().source()));
  return ValidateLayout(roster.layout());
}

absl::Status ValidateView(const wire::ClusterView& view, const wire::Roster& roster,
                          uint32_t slices) {
  if (view.generation() == 0) return Invalid("it names no generation");
  if ((view.version() | view.steps()) >> 48) return Invalid("it begins after too many steps");
  if (!wire::ClusterView::Origin_IsValid(view.origin())) return Invalid("its origin is unknown");
  for (const uint32_t replica : view.out_of_sync()) {
    if (replica >= ReplicaCount(roster.layout())) return Invalid("there is no replica ", replica);
  }
  if (!std::ranges::equal(view.trainers(), roster.trainers()) || view.slices() != slices)
    return Invalid("it has other trainers or slices than the job");
  if (slices != 0 && uint32_t(view.trainers_size()) > slices)
    return Invalid("it has more trainers than slices");
  return absl::OkStatus();
}

void UseOwnAddresses(const std::vector<std::string>& endpoints, wire::Roster& roster) {
  for (wire::Layout::Pserver& pserver : *roster.mutable_layout()->mutable_pservers()) {
    if (pserver.added() || pserver.id() >= endpoints.size()) continue;
    // Flags that were written after some pservers had gone have the others at other positions.
    if (std::ranges::count(endpoints, pserver.endpoint()) == 0)
      pserver.set_endpoint(endpoints[pserver.id()]);
  }
}

}  // namespace gradwire
