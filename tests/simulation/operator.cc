#include "tests/simulation/operator.h"

#include "proto/internal/pserver.pb.h"

namespace gradwire::simulation {

void Operator::Tick() {
  if (ticks_++ % 4 != 0) return;
  const wire::Roster roster = world_.NewestRoster();
  const bool undone = !roster.setback().empty() && roster.epoch() > first_epoch_;
  const bool moves = !request_.pservers().empty() && !undone &&
                     !SamePservers(request_.pservers(), roster.layout().pservers());
  const bool shrinks = request_.has_trainers() && int(request_.trainers()) < roster.trainers_size();
  const bool gives_up = !request_.lost().empty() && RankOf(roster, request_.lost(0)) > 0;
  for (const auto& [id, connection] : std::exchange(connections_, {}))
    connection->Close(kCallerEnd, absl::OkStatus());
  if (world_.has_finished || !(moves || shrinks || gives_up)) {
    outcome = absl::OkStatus();
    return;
  }

  wire::TrainerMessage message;
  *message.mutable_resize() = request_;
  message.mutable_resize()->set_epoch(roster.epoch());
  const Pservers& pservers = roster.layout().pservers();
  const uint32_t addressee = pservers[world_.timeline.Below(pservers.size())].id();
  for (const wire::Layout::Pserver& pserver : pservers) {
    if (!gives_up && pserver.id() != addressee) continue;
    Call(pserver.id(), pserver.id(), &never_cut_,
         {[](const Frame&) {}, [](const absl::Status&) {}});
    connections_[pserver.id()]->Send(kCallerEnd, {message.SerializeAsString()});
  }
}

}  // namespace gradwire::simulation
