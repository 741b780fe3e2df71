#include "pserver/core/host.h"

#include <algorithm>

#include "common/job/cluster_view.h"

namespace gradwire::pserver {

Host::Host(ServerOptions options, absl::Time now) : context_{std::move(options), now} {
  // Slot 0 is there from the start, so that trainers that never come are missed.
  servers_[0] = std::make_unique<Server>(context_, 0);
}

Effects Host::Accepted(absl::Time now, StreamId id, const std::string& peer) {
  constexpr size_t kSpareStreams = 32;
  streams_[id] = {peer, now};
  if (streams_.size() > servers_.size() * context_.options.trainers + kSpareStreams)
    context_.effects.closes.push_back(
        {id, absl::UnavailableError("too many streams are waiting to join")});
  return Flush();
}

Effects Host::Received(absl::Time now, StreamId id, const Frame& frame) {
  context_.now = now;
  if (!streams_.contains(id)) return {};
  if (const absl::Status status = Route(id, streams_[id], frame); !status.ok()) {
    Forget(id, status, !absl::IsUnavailable(status) && OutcomeOf(status) != Outcome::kViewEnded);
    context_.effects.closes.push_back({id, status});
  }
  return Flush();
}

absl::Status Host::Route(StreamId id, Stream& stream, const Frame& frame) {
  wire::TrainerMessage message;
  if (!message.ParseFromString(frame.header))
    return Invalid("malformed message: it is not a TrainerMessage");
  if (stream.trainer) return servers_[stream.slot]->Handle(*stream.trainer, message, frame);
  const wire::Join& join = message.join();
  stream.slot = message.fetch_pages().slot();
  if (!message.has_fetch_pages()) {
    if (!message.has_join()) return Invalid("malformed message: a stream must begin with Join");
    GW_RETURN_IF_ERROR(CheckJoin(join, context_.options));
    stream.slot = SlotOf(join.placement(), join.replica());
    if (!servers_.contains(stream.slot))
      servers_[stream.slot] = std::make_unique<Server>(context_, stream.slot);
  }
  if (!servers_.contains(stream.slot) || !servers_[stream.slot])
    return absl::UnavailableError("that replica is not here");
  stream.idle_since = context_.now;
  if (message.has_fetch_pages()) return servers_[stream.slot]->HandleFetch(id, message);
  GW_RETURN_IF_ERROR(servers_[stream.slot]->HandleJoin(id, stream.peer, join));
  stream.trainer = join.trainer();
  return absl::OkStatus();
}

Effects Host::Closed(absl::Time now, StreamId id, const absl::Status& status) {
  context_.now = now;
  if (streams_.contains(id)) Forget(id, status, !status.ok() && !absl::IsUnavailable(status));
  return Flush();
}

void Host::Forget(StreamId id, const absl::Status& status, bool worth_a_line) {
  const auto [peer, idle_since, trainer, slot] = streams_.extract(id).mapped();
  if (trainer) servers_[slot]->Disconnected(*trainer);
  const std::string who = trainer ? absl::StrCat("trainer ", *trainer, " (", peer, ")") : peer;
  if (worth_a_line)
    context_.effects.notes.push_back(absl::StrCat("refused ", who, ": ", status.message()));
}

Effects Host::Fetched(absl::Time now, uint32_t slot, const absl::StatusOr<Frame>& frame) {
  context_.now = now;
  if (servers_[slot]) servers_[slot]->Fetched(frame);
  return Flush();
}

Effects Host::TaskDone(absl::Time now, const Task& task) {
  context_.now = now;
  if (servers_[task.slot]) servers_[task.slot]->TaskDone(task);
  return Flush();
}

Effects Host::Tick(absl::Time now) {
  // A stray trainer with more --replicas has made a Server, which must not time out and end the
  // job.
  const std::optional<uint32_t> slots = servers_[0] ? servers_[0]->slots() : std::nullopt;
  for (auto& [slot, server] : servers_) {
    if (server && slots && slot >= *slots)
      std::exchange(server, nullptr)->Follow(Refused("the job has fewer replicas"));
  }
  for (const auto& [id, stream] : streams_) {
    if (!stream.trainer &&
        now - stream.idle_since > (servers_[0] ? servers_[0]->timeout() : kMinTimeout))
      context_.effects.closes.push_back(
          {id, absl::UnavailableError("the stream did not join in time")});
  }
  return ForEachServer(now, [](Server& server) { server.Tick(); });
}

Effects Host::Stop(absl::Time now, absl::string_view signal) {
  return ForEachServer(now, [&](Server& server) { server.Stop(std::string(signal)); });
}

Effects Host::TrainersAreAlive(absl::Time now) {
  return ForEachServer(now, [](Server& server) { server.TrainersAreAlive(); });
}

Effects Host::ForEachServer(absl::Time now, absl::FunctionRef<void(Server&)> call) {
  context_.now = now;
  for (const auto& [slot, server] : servers_) {
    if (server) call(*server);
  }
  return Flush();
}

Effects Host::Flush() {
  // Once one Server has exited, the others follow it, so they get a second turn.
  std::optional<Server::Exit> first;
  for (int turn = 0; turn < 1 + first.has_value(); ++turn) {
    for (auto& [slot, server] : servers_) {
      if (server && first) server->Follow(first->farewell);
      const std::optional<Server::Exit> exit = server ? server->Flush() : std::nullopt;
      if (exit) server.reset();
      if (!first) first = exit;
    }
  }
  Effects effects = std::exchange(context_.effects, {});
  for (const Effects::Close& close : effects.closes) streams_.erase(close.stream);
  if (!first || std::ranges::any_of(servers_, [](auto& entry) { return entry.second != nullptr; }))
    return effects;
  for (const auto& [id, stream] : streams_) effects.closes.push_back({id, first->farewell});
  effects.exit = first->status;
  return effects;
}

v1::PserverStatus Host::Status(absl::Time now) const {
  v1::PserverStatus status;
  status.set_state(v1::PserverStatus::FINISHED);
  for (const auto& [slot, server] : servers_) {
    if (!server) continue;
    const v1::PserverStatus own = StatusOf(server->StateAt(now));
    if (slot == 0) status = own;
    for (int i = 0; slot != 0 && i < status.trainers_size(); ++i) {
      v1::TrainerStatus& trainer = *status.mutable_trainers(i);
      trainer.set_sent_bytes(trainer.sent_bytes() + own.trainers(i).sent_bytes());
      trainer.set_received_bytes(trainer.received_bytes() + own.trainers(i).received_bytes());
    }
  }
  status.set_pserver(context_.options.index);
  return status;
}

absl::Status Host::CheckInvariants() const {
  for (const auto& [slot, server] : servers_) {
    if (server) GW_RETURN_IF_ERROR(server->CheckInvariants());
  }
  return absl::OkStatus();
}

}  // namespace gradwire::pserver
