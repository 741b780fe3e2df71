#include "tests/simulation/pserver.h"

#include <algorithm>

namespace gradwire::simulation {

void Pserver::OnBoot() {
  pserver::ServerOptions options{world_.endpoints, index_, world_.trainers, id_, kTimeout};
  if (!world_.options.checkpoint_dir.empty()) options.checkpoints.emplace(disk, kFolder);
  options.table_dir = world_.options.table_dir;
  std::optional<wire::Roster> roster;
  if (world_.rosters.contains(index_)) roster = world_.rosters[index_];
  host_ = std::make_unique<pserver::Host>(options, now(), roster);
}

void Pserver::Accept(const std::shared_ptr<Connection>& connection) {
  const StreamId id = ++last_stream_;
  connections_[id] = connection;
  const auto on_frame = [=, this](const Frame& frame) {
    Run([=, this, own = Frame{frame.header, frame.payload.Copy()}] {
      Apply(host_->Received(now(), id, own));
    });
  };
  const auto on_closed = [=, this](const absl::Status&) {
    Run([=, this] { Apply(host_->Closed(now(), id, absl::OkStatus())); });
  };
  connection->Listen(kPserverEnd, {on_frame, on_closed});
  if (!running()) return connection->Break();
  Run([=, this] { Apply(host_->Accepted(now(), id, "peer")); });
}

void Pserver::SendFetch(const pserver::Fetch& fetch) {
  const pserver::FetchKey source = fetch.key;
  const uint64_t key = ~(uint64_t{source.slot} << 32 | source.source);
  if (fetch.connect_to) {
    if (connections_.contains(key)) connections_[key]->Close(kCallerEnd, absl::OkStatus());
    const auto on_frame = [=, this](const Frame& frame) {
      dies_while_moving ? Kill() : Apply(host_->Fetched(now(), source, frame));
    };
    const auto on_closed = [=, this](const absl::Status&) {
      Apply(host_->Fetched(now(), source, absl::UnavailableError("the stream ended")));
    };
    Call(key, PserverAt(*fetch.connect_to), &world_.pservers_cut, {on_frame, on_closed});
  }
  connections_[key]->Send(kCallerEnd, fetch.frame);
}

void Pserver::Apply(pserver::Effects effects) {
  if (!running()) return;
  world_.ExpectOk(host_->CheckInvariants());
  // An operator may ask at any time, also while the replicas still serve an older roster.
  if (!effects.exit && !effects.notes.empty()) host_->Status(now());
  if (effects.roster) world_.rosters[index_] = *effects.roster;
  for (const auto& [id, frame] : effects.sends) connections_[id]->Send(kPserverEnd, frame);
  for (const auto& [id, status] : effects.closes) {
    world_.Expect(!absl::IsInvalidArgument(status), std::string(status.message()));
    if (const std::optional<Frame> farewell = pserver::FarewellOf(status))
      connections_[id]->Send(kPserverEnd, *farewell);
    // Like gRPC, the network carries only a status's code and message.
    connections_[id]->Close(kPserverEnd, {status.code(), status.message()});
  }
  for (const pserver::Fetch& fetch : effects.fetches) SendFetch(fetch);
  for (pserver::Task& task : effects.tasks) {
    world_.disk_reads += task.kind == pserver::Task::kRowFile;
    Soon([this, task = std::move(task)]() mutable {
      task.result = task.run();
      if (running()) Apply(host_->TaskDone(now(), task));
    });
  }
  for (const std::string& note : effects.notes) world_.Trace("pserver", index_, note);
  if (effects.exit) world_.Trace("pserver", index_, effects.exit->ToString());
  outcome = std::move(effects.exit);
}

}  // namespace gradwire::simulation
