#include "pserver/core/host.h"

#include <algorithm>

#include "common/job/roster.h"

namespace gradwire::pserver {

Host::Host(ServerOptions options, absl::Time now, std::optional<wire::Roster> roster)
    : context_{std::move(options), now}, needed_at_(now) {
  const ServerOptions& own = context_.options;
  context_.roster = std::move(roster).value_or(
      FirstRoster(own.endpoints, own.trainers, own.replicas.value_or(1)));
  // Slot 0 is there from the start, so that trainers that never come are missed.
  if (InRoster()) servers_[0] = std::make_unique<Server>(context_, 0);
}

bool Host::InRoster() const {
  return PositionOf(context_.roster.layout(), context_.options.index).has_value();
}

bool Host::IsEnding() const {
  return std::ranges::any_of(servers_, [](const auto& entry) {
    return entry.second ? entry.second->is_ending() : entry.first == 0;
  });
}

Effects Host::Accepted(absl::Time now, StreamId id, const std::string& peer) {
  constexpr size_t kSpareStreams = 32;
  streams_[id] = {peer, now};
  const wire::Roster& roster = context_.roster;
  const size_t silent =
      std::ranges::count(streams_, false, [](auto& e) { return e.second.has_spoken; });
  // Each other pserver may fetch pages for each of its replicas, and trainers may wait to join.
  const size_t most = std::max<size_t>(1, servers_.size()) * (kMaxTrainers + kMaxPservers);
  if (silent > servers_.size() * roster.trainers_size() + kSpareStreams || streams_.size() > most)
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
  const bool needs_no_join = message.has_join() || message.has_fetch_pages() ||
                             message.has_resize() || (message.has_roster() && !stream.has_spoken);
  const bool same_roster = message.roster_author() == context_.roster.author();
  if (!needs_no_join && !same_roster && stream.has_spoken) return absl::OkStatus();
  if (message.has_roster()) {
    if (stream.trainer && stream.rank != 0) return Invalid("only the lead writes a roster");
    return HearOf(message.roster());
  }
  if (message.has_join() && stream.trainer) {
    // A trainer may hear of a new roster from another pserver first. Any other Join is a repeat.
    if (!IsNewer(message.join().roster(), context_.roster)) return absl::OkStatus();
    return HandleJoin(id, stream, message.join());
  }
  if (stream.rank) return servers_[stream.slot]->Handle(*stream.rank, message, frame);
  if (stream.trainer) {
    servers_[stream.slot]->CandidateHeard(*stream.trainer);
    return message.has_abort() ? absl::UnavailableError("it has left") : absl::OkStatus();
  }
  stream.idle_since = context_.now;
  const bool was_redirected = std::exchange(stream.has_spoken, true);
  if (message.has_fetch_pages()) return HandleFetch(id, message);
  if (message.has_resize()) return HandleResize(id, message.resize());
  if (message.has_join()) return HandleJoin(id, stream, message.join());
  if (was_redirected) return absl::UnavailableError("it has not joined again");
  return Invalid("malformed message: a stream must begin with Join");
}

absl::Status Host::HandleJoin(StreamId id, Stream& stream, const wire::Join& join) {
  GW_RETURN_IF_ERROR(ValidateJoin(join));
  const wire::Roster &theirs = join.roster(), &own = context_.roster;
  const bool stale = IsNewer(own, theirs), newer = IsNewer(theirs, own);
  const bool other_trainers = !std::ranges::equal(theirs.trainers(), own.trainers());
  if (other_trainers && !newer && (!IsElastic(join) || (join.redirected() && !stale)))
    return OtherTrainerCount(join, own.trainers_size());
  if (!stale) GW_RETURN_IF_ERROR(CheckJoin(join, context_.options));
  if (stale || newer || other_trainers || join.trainer() == kNoTrainerId) {
    if (IsEnding()) return JobHasFinished();
    if (first()) GW_RETURN_IF_ERROR(first()->CheckSettings(join));
  }
  if (newer) Adopt(theirs);
  if (stale) return Redirect(id, own), absl::OkStatus();
  if (!InRoster() || theirs.layout().id() != own.layout().id())
    return Invalid("its roster differs from the pserver's own of that epoch");
  if (join.trainer() == kNoTrainerId || (other_trainers && !newer)) {
    wire::Roster corrected = theirs;
    *corrected.mutable_trainers() = own.trainers();
    Redirect(id, corrected, join.trainer() == kNoTrainerId ? first()->OfferId() : join.trainer());
    return absl::OkStatus();
  }

  const uint32_t slot = SlotOf(theirs.layout(), join.replica());
  if (!servers_.contains(slot)) servers_[slot] = std::make_unique<Server>(context_, slot);
  if (!servers_[slot]) return absl::UnavailableError("that replica is not here");
  const std::optional<uint32_t> rank = RankOf(own, join.trainer());
  GW_RETURN_IF_ERROR(rank ? servers_[slot]->HandleJoin(*rank, id, stream.peer, join)
                          : servers_[slot]->HandleCandidate(id, stream.peer, join));
  stream.trainer = join.trainer();
  stream.rank = rank;
  stream.slot = slot;
  return absl::OkStatus();
}

Effects Host::Closed(absl::Time now, StreamId id, const absl::Status& status) {
  context_.now = now;
  if (streams_.contains(id)) Forget(id, status, !status.ok() && !absl::IsUnavailable(status));
  return Flush();
}

void Host::Forget(StreamId id, const absl::Status& status, bool worth_a_line) {
  const auto [peer, idle_since, has_spoken, trainer, rank, slot] = streams_.extract(id).mapped();
  if (trainer) rank ? servers_[slot]->Disconnected(*rank) : servers_[slot]->CandidateGone(*trainer);
  const std::string who = trainer ? absl::StrCat("trainer ", *trainer, " (", peer, ")") : peer;
  if (worth_a_line)
    context_.effects.notes.push_back(absl::StrCat("refused ", who, ": ", status.message()));
}

Effects Host::Fetched(absl::Time now, FetchKey key, const absl::StatusOr<Frame>& frame) {
  context_.now = now;
  if (servers_.contains(key.slot) && servers_[key.slot])
    servers_[key.slot]->Fetched(key.source, frame);
  return Flush();
}

Effects Host::TaskDone(absl::Time now, const Task& task) {
  context_.now = now;
  if (task.slot == Task::kHostSlot) task.done(task.result);
  if (servers_.contains(task.slot) && servers_[task.slot]) servers_[task.slot]->TaskDone(task);
  return Flush();
}

Effects Host::Tick(absl::Time now) {
  // A stray trainer with more --replicas has made a Server, which must not time out and end the
  // job.
  const std::optional<uint32_t> slots = first() ? first()->slots() : std::nullopt;
  for (auto& [slot, server] : servers_) {
    if (server && slots && slot >= *slots)
      std::exchange(server, nullptr)->Follow(Refused("the job has fewer replicas"));
  }
  const absl::Duration timeout = first()            ? first()->timeout()
                                 : servers_.empty() ? context_.options.timeout
                                                    : kMinTimeout;
  if (servers_.empty() && now - needed_at_ > timeout) {
    exit_ = context_.roster.epoch() > 0
                ? absl::OkStatus()
                : TimedOut("no job took this pserver in within ", absl::FormatDuration(timeout));
  }
  for (const auto& [id, stream] : streams_) {
    if (!stream.trainer && now - stream.idle_since > timeout)
      context_.effects.closes.push_back(
          {id, absl::UnavailableError("the stream did not join in time")});
  }
  return ForEachServer(now, [](Server& server) { server.Tick(); });
}

Effects Host::Stop(absl::Time now, absl::string_view signal) {
  // A process that is being drained has state that nobody else may have yet.
  if (servers_.empty() && (context_.handed_over.empty() || context_.signal))
    exit_ = absl::OkStatus();
  if (servers_.empty()) context_.signal = {std::string(signal), now};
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
  std::optional<Server::Exit> earliest;
  for (int turn = 0; turn < 1 + earliest.has_value(); ++turn) {
    for (auto& [slot, server] : servers_) {
      if (server && earliest) server->Follow(earliest->farewell);
      const std::optional<Server::Exit> exit = server ? server->Flush() : std::nullopt;
      if (exit) server.reset();
      if (!earliest) earliest = exit;
    }
  }
  if (std::exchange(context_.handover_is_over, false) && !earliest) EndHandover();
  if (exit_) earliest = {*exit_, absl::UnavailableError("the pserver has left the job")};
  Effects effects = std::exchange(context_.effects, {});
  for (const Effects::Close& close : effects.closes) streams_.erase(close.stream);
  if (!earliest ||
      std::ranges::any_of(servers_, [](auto& entry) { return entry.second != nullptr; }))
    return effects;
  for (const auto& [id, stream] : streams_) effects.closes.push_back({id, earliest->farewell});
  effects.exit = earliest->status;
  return effects;
}

v1::PserverStatus Host::Status(absl::Time now) const {
  v1::PserverStatus status;
  status.set_state(!servers_.empty()              ? v1::PserverStatus::FINISHED
                   : context_.roster.epoch() == 0 ? v1::PserverStatus::WAITING
                                                  : v1::PserverStatus::DRAINING);
  for (const auto& [slot, server] : servers_) {
    if (!server) continue;
    const v1::PserverStatus own = StatusOf(server->StateAt(now));
    if (slot == 0) status = own;
    if (slot == 0) continue;
    status.set_pieces_left(status.pieces_left() + own.pieces_left());
    for (int i = 0; i < std::min(status.trainers_size(), context_.roster.trainers_size()); ++i) {
      v1::TrainerStatus& trainer = *status.mutable_trainers(i);
      trainer.set_sent_bytes(trainer.sent_bytes() + own.trainers(i).sent_bytes());
      trainer.set_received_bytes(trainer.received_bytes() + own.trainers(i).received_bytes());
    }
  }
  status.set_pserver(context_.options.index);
  status.set_moved_bytes(context_.moved_bytes);
  v1::ViewStatus& view = *status.mutable_view();
  view.set_epoch(context_.roster.epoch());
  view.set_setback(context_.roster.setback());
  for (const wire::Layout::Pserver& pserver : context_.roster.layout().pservers()) {
    v1::ViewStatus::Pserver& listed = *view.add_pservers();
    listed.set_id(pserver.id());
    listed.set_endpoint(pserver.endpoint());
  }
  return status;
}

absl::Status Host::CheckInvariants() const {
  for (const auto& [slot, server] : servers_) {
    if (server) GW_RETURN_IF_ERROR(server->CheckInvariants());
  }
  return absl::OkStatus();
}

}  // namespace gradwire::pserver
