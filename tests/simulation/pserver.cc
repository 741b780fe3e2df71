#include "tests/simulation/pserver.h"

#include <algorithm>

namespace gradwire::simulation {

void Pserver::OnBoot() {
  pserver::ServerOptions options{world_.endpoints, index_, world_.trainers, id_, kTimeout};
  if (!world_.options.checkpoint_dir.empty()) options.checkpoints.emplace(disk, kFolder);
  host_ = std::make_unique<pserver::Host>(options, now());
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
  const uint32_t slot = fetch.slot;
  const uint64_t key = UINT64_MAX - slot;
  if (fetch.connect_to) {
    if (connections_.contains(key)) connections_[key]->Close(kCallerEnd, absl::OkStatus());
    const auto on_frame = [=, this](const Frame& frame) {
      Apply(host_->Fetched(now(), slot, frame));
    };
    const auto on_closed = [=, this](const absl::Status&) {
      Apply(host_->Fetched(now(), slot, absl::UnavailableError("the stream ended")));
    };
    Call(key, std::ranges::find(world_.endpoints, *fetch.connect_to) - world_.endpoints.begin(),
         &world_.pservers_cut, {on_frame, on_closed});
  }
  connections_[key]->Send(kCallerEnd, fetch.frame);
}

void Pserver::Apply(pserver::Effects effects) {
  if (!running()) return;
  world_.ExpectOk(host_->CheckInvariants());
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
