#include "pserver/core/host.h"

#include <algorithm>

namespace gradwire::pserver {
namespace {

template <typename T>
void MoveAll(std::vector<T>& from, std::vector<T>& to) {
  std::move(from.begin(), from.end(), std::back_inserter(to));
}

}  // namespace

Host::Host(ServerOptions options, absl::Time now) : options_(std::move(options)) {
  servers_[0] = std::make_unique<Server>(options_, now);
}

void Host::Call(absl::Time now, uint32_t copy, absl::FunctionRef<Effects(Server&)> call) {
  std::unique_ptr<Server>& server = servers_[copy];
  if (!server) return;
  Effects more = call(*server);
  for (const Effects::Close& close : more.closes) routes_.erase(close.stream);
  if (more.queue_limit)
    effects_.queue_limit = queue_limit_ = std::max(queue_limit_, *more.queue_limit);
  MoveAll(more.sends, effects_.sends);
  MoveAll(more.closes, effects_.closes);
  MoveAll(more.tasks, effects_.tasks);
  MoveAll(more.notes, effects_.notes);
  if (!more.exit) return;
  server.reset();
  CallAll(now, [&](Server& other) { return other.Follow(now, more.farewell); });
  const auto gone = [](const auto& entry) { return entry.second == nullptr; };
  if (std::all_of(servers_.begin(), servers_.end(), gone)) effects_.exit = more.exit;
}

void Host::CallAll(absl::Time now, absl::FunctionRef<Effects(Server&)> call) {
  for (const auto& [copy, server] : servers_) Call(now, copy, call);
}

Effects Host::Flush() { return std::exchange(effects_, {}); }

Effects Host::Accepted(absl::Time now, StreamId stream, const std::string& peer) {
  if (servers_[0]) {
    routes_[stream] = {0, peer};
    Call(now, 0, [&](Server& server) { return server.Accepted(now, stream, peer); });
  } else {
    effects_.closes.push_back({stream, absl::UnavailableError("the pserver is ending")});
  }
  return Flush();
}

void Host::Reroute(absl::Time now, StreamId stream, const Frame& frame) {
  v1::TrainerMessage message;
  if (!message.ParseFromString(frame.header) || message.join().copy() == 0) return;
  ServerOptions options = options_;
  const uint32_t copy = options.copy = message.join().copy();
  // Copy 0 refuses it.
  if (!CheckJoin(message.join(), options).ok()) return;
  if (!servers_.contains(copy)) servers_[copy] = std::make_unique<Server>(options, now);
  if (!servers_[copy]) return;
  const std::string peer = routes_[stream].peer;
  routes_[stream].copy = copy;
  Call(now, 0, [&](Server& server) { return server.Closed(now, stream, absl::OkStatus()); });
  Call(now, copy, [&](Server& server) { return server.Accepted(now, stream, peer); });
}

Effects Host::Received(absl::Time now, StreamId stream, const Frame& frame) {
  if (routes_.contains(stream) && !std::exchange(routes_[stream].joined, true))
    Reroute(now, stream, frame);
  if (routes_.contains(stream))
    Call(now, routes_[stream].copy,
         [&](Server& server) { return server.Received(now, stream, frame); });
  return Flush();
}

Effects Host::Closed(absl::Time now, StreamId stream, const absl::Status& status) {
  if (const auto route = routes_.extract(stream)) {
    Call(now, route.mapped().copy,
         [&](Server& server) { return server.Closed(now, stream, status); });
  }
  return Flush();
}

Effects Host::TaskDone(absl::Time now, Task task) {
  Call(now, task.copy, [&](Server& server) { return server.TaskDone(now, std::move(task)); });
  return Flush();
}

Effects Host::Tick(absl::Time now) {
  CallAll(now, [&](Server& server) { return server.Tick(now); });
  return Flush();
}

Effects Host::Stop(absl::Time now, absl::string_view signal) {
  CallAll(now, [&](Server& server) { return server.Stop(now, signal); });
  return Flush();
}

Effects Host::TrainersAreAlive(absl::Time now) {
  CallAll(now, [&](Server& server) { return server.TrainersAreAlive(now); });
  return Flush();
}

v1::PserverStatus Host::Status(absl::Time now) const {
  v1::PserverStatus status;
  status.set_pserver(options_.index);
  status.set_state(v1::PserverStatus::FINISHED);
  for (const auto& [copy, server] : servers_) {
    if (!server) continue;
    const v1::PserverStatus own = server->Status(now);
    if (copy == 0) status = own;
    for (int i = 0; copy != 0 && i < status.trainers_size(); ++i) {
      v1::TrainerStatus& trainer = *status.mutable_trainers(i);
      trainer.set_sent_bytes(trainer.sent_bytes() + own.trainers(i).sent_bytes());
      trainer.set_received_bytes(trainer.received_bytes() + own.trainers(i).received_bytes());
    }
  }
  return status;
}

}  // namespace gradwire::pserver
