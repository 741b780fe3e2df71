#include "common/base/outcome.h"

#include "absl/strings/cord.h"
#include "absl/strings/str_cat.h"

namespace gradwire {
namespace {

constexpr char kPayloadKey[] = "gradwire/outcome";

// gradwire/client.h promises DATA_LOSS for a view that has ended.
absl::StatusCode CodeOf(Outcome outcome) {
  return outcome == Outcome::kViewEnded ? absl::StatusCode::kDataLoss : absl::StatusCode::kAborted;
}

}  // namespace

absl::Status StatusWith(Outcome outcome, absl::string_view message) {
  absl::Status status(CodeOf(outcome), message);
  status.SetPayload(kPayloadKey, absl::Cord(std::string(1, static_cast<char>(outcome))));
  return status;
}

Outcome OutcomeOf(const absl::Status& status) {
  const absl::optional<absl::Cord> payload = status.GetPayload(kPayloadKey);
  return payload ? static_cast<Outcome>((*payload)[0]) : Outcome::kNone;
}

absl::Status PeerFailed(absl::string_view cause) {
  return StatusWith(Outcome::kPeerFailed, absl::StrCat("the job has failed: ", cause));
}

}  // namespace gradwire
