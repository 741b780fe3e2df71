#include "collective/engine.h"

#include <algorithm>

#include "absl/strings/str_join.h"
#include "collective/deadlock.h"
#include "collective/eager.h"
#include "common/base/report.h"
#include "common/plan/limits.h"
#include "common/tensor/host_memory.h"

namespace gradwire::collective {
namespace {

// Of one peer's early messages. An honest one is a call ahead on each channel, or a window.
constexpr size_t kMaxHeldBytes = 256 << 20;
constexpr size_t kMaxChannels = 1 << 20;

void SetSpec(const Array& array, Announce::Array& spec) {
  spec.set_type(static_cast<Announce::Array::Type>(array.type));
  spec.mutable_shape()->Add(array.shape.begin(), array.shape.end());
}

// `array` is the operation's input or its result.
Scattered MemoryOf(const std::optional<Array>& array, const Operation& operation) {
  if (operation.pieces.size() > 0) return operation.pieces;
  return array && array->data ? Scattered(array->data, array->bytes()) : Scattered();
}

absl::StatusOr<Result> MakeResult(const Agreement& agreement, int me, const Operation& operation) {
  Result result{.rows = agreement.RowsFor(me)};
  if (agreement.root >= 0) result.note = agreement.announces[agreement.root]->note();
  const std::optional<Shape> shape = agreement.OutputShape(me);
  if (!shape) return result;
  result.array = operation.output.value_or(Array{agreement.type, *shape});
  if (!operation.output) {
    GW_ASSIGN_OR_RETURN(const Floats memory,
                        AllocateHost(result.array.bytes() / sizeof(float) + 1));
    result.array.data = memory.get();
    result.array.owner = memory;
  }
  return result;
}

}  // namespace

Engine::Engine(int rank, const std::vector<absl::Duration>& timeouts, absl::Time now)
    : rank_(rank), presences_(timeouts.size()), next_heartbeat_(now) {
  for (const absl::Duration timeout : timeouts) peers_.push_back({timeout, now});
}

Engine::Channel& Engine::ChannelOf(uint64_t id, bool has_hub) {
  if (const auto found = channels_.find(id); found != channels_.end()) return found->second;
  return channels_.emplace(id, Channel{id, has_hub ? 1 : first_sequence_, has_hub}).first->second;
}

wire::PeerMessage Engine::HeaderOf(const Channel& channel) {
  wire::PeerMessage header;
  header.set_channel(channel.id);
  header.set_sequence(channel.sequence);
  header.set_has_hub(channel.has_hub);
  return header;
}

// A channel that is not broken has had every member's announcement of each call that has ended.
void Engine::ForgetIfIdle(const Channel& channel) {
  if (channel.has_hub || channel.run || !channel.held.empty() || channel.broken_at != UINT64_MAX)
    return;
  first_sequence_ = std::max(first_sequence_, channel.sequence);
  const uint64_t id = channel.id;
  channels_.erase(id);
}

void Engine::Submit(std::shared_ptr<Operation> operation) {
  Channel& channel = ChannelOf(operation->channel, HasHub(operation->members.size()));
  channel.queue.push_back(std::move(operation));
  Advance(channel);
}

void Engine::Received(absl::Time now, int rank, const Frame& frame) {
  Peer& peer = peers_[rank];
  if (!peer.fate.empty()) return;
  peer.last_heard = now;
  wire::PeerMessage header;
  if (!header.ParseFromString(frame.header)) return Lose(rank, "sent a malformed message");
  if (header.has_leave()) return Lose(rank, "has exited");
  if (header.has_presence()) {
    presences_[rank] = header.presence();
    return;
  }
  const size_t bytes = frame.size() + sizeof(Held);
  if (peer.held_bytes + bytes > kMaxHeldBytes || channels_.size() > kMaxChannels) {
    return Lose(rank, "sent too much that this rank had not asked for");
  }
  Channel& channel = ChannelOf(header.channel(), header.has_hub());
  if (!channel.has_hub) header.set_sequence(channel.numbers.Translate(rank, header));
  if (header.has_failure()) {
    OnFailure(channel, rank, std::move(header));
  } else {
    peer.held_bytes += bytes;
    channel.held.push_back({rank, std::move(header), frame.payload, bytes});
  }
  Advance(channel);
  ForgetIfIdle(channel);
}

std::optional<Destination> Engine::Place(int rank, const std::string& header, size_t bytes) const {
  wire::PeerMessage message;
  if (!peers_[rank].fate.empty() || !message.ParseFromString(header)) return std::nullopt;
  const auto found = active_.find(message.channel());
  if (found == active_.end()) return std::nullopt;
  const Channel& channel = *found->second;
  const uint64_t sequence =
      channel.has_hub ? message.sequence() : channel.numbers.OfLatest(rank, message.sequence());
  if (!channel.run || !channel.run->transfer || channel.run->ended ||
      sequence != channel.sequence) {
    return std::nullopt;
  }
  const std::vector<int>& ranks = channel.run->operation->members;
  const size_t member = std::ranges::find(ranks, rank) - ranks.begin();
  if (member == ranks.size()) return std::nullopt;
  const Scattered place = channel.run->transfer->Place(member, message.body_case(), bytes);
  if (place.size() != bytes) return std::nullopt;
  return Destination{place.Pieces(), channel.run->NewLoan()};
}

void Engine::OnFailure(Channel& channel, int rank, wire::PeerMessage header) {
  if (header.failure().unless_begun()) {
    if (header.sequence() < channel.sequence + channel.run.has_value()) return;
    header.mutable_failure()->clear_unless_begun();
    Send(rank, header);
  }
  Break(channel, header.sequence(), absl::AbortedError(Printable(header.failure().reason())));
}

void Engine::Closed(int rank) { Lose(rank, "has died or lost its connection"); }

void Engine::Lose(int rank, std::string fate) {
  if (!peers_[rank].fate.empty()) return;
  peers_[rank].fate = std::move(fate);
  presences_[rank].Clear();
  effects_.closes.push_back(rank);
  for (const auto& [id, channel] : active_) Advance(*channel);
}

bool Engine::has_peers() const {
  return std::count_if(peers_.begin(), peers_.end(), [](auto& peer) { return peer.fate.empty(); }) >
         1;
}

void Engine::Advance(Channel& channel) {
  if (!channel.run && !channel.queue.empty()) Begin(channel);
  Deliver(channel);
  if (!channel.run || channel.run->ended) return;
  Run& run = *channel.run;
  if (channel.sequence >= channel.broken_at) return Fail(channel, channel.failure);
  if (run.operation->cancelled || left_) {
    return Fail(channel, absl::CancelledError(absl::StrCat(
                             "rank ", rank_, left_ ? " exited during " : " gave up ",
                             Describe(*run.announces[run.me]), " (", run.WhoDidWhat(), ")")));
  }
  if (!run.transfer && !run.AwaitsAnyone()) {
    OnAllAnnounced(channel);
    Deliver(channel);
  }
  run.ended |= !run.AwaitsAnyone();
  if (run.ended) return;
  if (const absl::Status status = CheckPeersAreThere(run, false); !status.ok())
    return Fail(channel, status);
  if (run.follows_hub() && !run.transfer && !run.has_alerted_hub) AlertHub(channel);
}

// A hub that is busy elsewhere does not know the group, and so cannot miss a member.
void Engine::AlertHub(Channel& channel) {
  const absl::Status status = CheckPeersAreThere(*channel.run, true);
  if (status.ok()) return;
  channel.run->has_alerted_hub = true;
  wire::PeerMessage header = HeaderOf(channel);
  header.mutable_failure()->set_reason(std::string(status.message()));
  header.mutable_failure()->set_unless_begun(true);
  Send(channel.run->operation->members[kHub], header);
}

void Engine::Begin(Channel& channel) {
  Run& run = channel.run.emplace(Run{std::move(channel.queue.front())});
  channel.queue.pop_front();
  active_[channel.id] = &channel;
  const Operation& operation = *run.operation;
  const std::vector<int>& ranks = operation.members;
  run.me = std::find(ranks.begin(), ranks.end(), rank_) - ranks.begin();
  run.announces.resize(ranks.size());
  run.parts.resize(ranks.size());

  const auto announce = std::make_shared<Announce>(operation.announce);
  run.announces[run.me] = announce;
  if (operation.input) SetSpec(*operation.input, *announce->mutable_input());
  if (operation.output) SetSpec(*operation.output, *announce->mutable_output());
  if (channel.sequence >= channel.broken_at) return;

  // A call that makes no sense is announced all the same, so that every member hears why.
  const bool is_valid = CheckAnnounce(*announce, ranks, run.me).ok();
  announce->set_eager(is_valid && FitsAnnouncement(*announce, ranks, run.me));
  // The input is copied, since the result may overwrite it before it has been sent.
  Payload input;
  if (announce->eager() && InputBytes(*announce, rank_) > 0)
    input = MemoryOf(operation.input, operation).Lend().Copy();
  wire::PeerMessage header = HeaderOf(channel);
  *header.mutable_announce() = *announce;
  for (int i = 0; i < (channel.has_hub ? kHub + 1 : static_cast<int>(ranks.size())); ++i) {
    Payload part = channel.has_hub || input.size() == 0
                       ? input
                       : Slice(input, PartFor(*announce, ranks, run.me, i));
    if (i == run.me) {
      run.parts[i] = std::move(part);
    } else {
      Send(ranks[i], header, std::move(part));
    }
  }
}

void Engine::Deliver(Channel& channel) {
  for (Held& held : std::exchange(channel.held, {})) {
    const uint64_t sequence = held.header.sequence();
    Run* run = channel.run && sequence == channel.sequence ? &*channel.run : nullptr;
    const bool stale =
        sequence < channel.sequence || sequence >= channel.broken_at || (run && run->ended);
    const bool announces = held.header.has_announce() || held.header.has_summary();
    if (!stale && (run == nullptr || (!run->transfer && !announces))) {
      channel.held.push_back(std::move(held));
      continue;
    }
    peers_[held.rank].held_bytes -= held.bytes;
    if (stale) continue;
    const std::vector<int>& ranks = run->operation->members;
    const size_t member = std::find(ranks.begin(), ranks.end(), held.rank) - ranks.begin();
    if (member == ranks.size()) continue;
    const absl::Status status =
        run->transfer ? run->transfer->Receive(member, held.header.body_case(), held.payload)
                      : run->TakeAnnouncement(member, held.header, std::move(held.payload));
    if (!status.ok())
      Fail(channel, Annotate(status, absl::StrCat("rank ", held.rank, " broke the protocol")));
  }
}

void Engine::OnAllAnnounced(Channel& channel) {
  Run& run = *channel.run;
  const Operation& operation = *run.operation;
  const absl::StatusOr<Agreement> agreement = Agree(run.announces, operation.members);
  if (channel.has_hub && run.me == kHub && !(agreement.ok() && agreement->eager))
    SendSummary(channel);
  if (!agreement.ok()) {
    run.result = agreement.status();
    run.ended = true;
    return;
  }
  run.result = MakeResult(*agreement, run.me, operation);
  if (!run.result.ok())
    return Fail(channel, Annotate(run.result.status(), absl::StrCat("rank ", rank_)));
  const auto send = [this, &channel](int member, Body body, const Payload& bytes) {
    SendData(channel, member, body, bytes);
  };
  const TransferSetup setup{*agreement,
                            operation.members,
                            run.me,
                            MemoryOf(operation.input, operation),
                            MemoryOf(run.result->array, operation),
                            send};
  if (!agreement->eager) {
    run.transfer = IsReduction(agreement->kind) ? StartReduction(setup) : StartCopy(setup);
  } else if (const absl::Status status = FinishEagerly(channel, setup); !status.ok()) {
    Fail(channel, status);
  }
}

absl::Status Engine::FinishEagerly(Channel& channel, const TransferSetup& setup) {
  std::vector<Payload>& parts = channel.run->parts;
  if (!channel.has_hub) {
    for (int i = 0; i < setup.size(); ++i) {
      if (parts[i].size() != setup.Part(i, setup.me).size) return WrongSize(setup.ranks[i]);
    }
    JoinParts(setup.agreement, parts, setup.output);
    return absl::OkStatus();
  }
  if (setup.me == kHub) {
    GW_ASSIGN_OR_RETURN(parts, ResultsAtHub(setup.agreement, setup.ranks, parts));
    SendSummary(channel, parts);
  }
  if (parts[kHub].size() != setup.output.size()) return WrongSize(setup.ranks[kHub]);
  setup.output.Write(0, parts[kHub]);
  return absl::OkStatus();
}

void Engine::SendSummary(const Channel& channel, const std::vector<Payload>& results) {
  wire::PeerMessage header = HeaderOf(channel);
  *header.mutable_summary() = Summarize(channel.run->announces);
  const std::vector<int>& ranks = channel.run->operation->members;
  for (size_t i = 0; i < ranks.size(); ++i)
    Send(ranks[i], header, results.empty() ? Payload() : results[i]);
}

// Only from the hub can the other members learn whom they wait for, which their notes and the
// search for deadlocks need.
void Engine::SummarizeLongWaits(absl::Time now) {
  const absl::Duration patience = std::min(kNoticeableSilence, peers_[rank_].timeout) / 4;
  for (const auto& [id, channel] : active_) {
    Run& run = *channel->run;
    if (!channel->has_hub || run.me != kHub || run.ended || run.transfer) continue;
    run.first_tick = run.first_tick.value_or(now);
    const size_t announced = run.announces.size() - std::ranges::count(run.announces, nullptr);
    if (now - *run.first_tick >= patience && std::exchange(run.summarized, announced) != announced)
      SendSummary(*channel);
  }
}

absl::Status Engine::CheckPeersAreThere(const Run& run, bool all) const {
  const std::vector<int>& ranks = run.operation->members;
  std::vector<std::string> gone;
  for (size_t i = 0; i < ranks.size(); ++i) {
    const std::string& fate = peers_[ranks[i]].fate;
    if (!fate.empty() && (all || run.Awaits(i)))
      gone.push_back(absl::StrCat("rank ", ranks[i], " ", fate));
  }
  if (gone.empty()) return absl::OkStatus();
  return absl::UnavailableError(
      absl::StrCat(absl::StrJoin(gone, "; "), " (", run.WhoDidWhat(), ")"));
}

void Engine::Break(Channel& channel, uint64_t sequence, const absl::Status& cause) {
  if (sequence >= channel.broken_at) return;
  channel.broken_at = sequence;
  channel.failure = cause;
}

void Engine::Fail(Channel& channel, const absl::Status& cause) {
  Run& run = *channel.run;
  Break(channel, channel.sequence, cause);
  run.ended = true;
  run.result = channel.failure;
  if (channel.sequence > channel.broken_at) return;
  wire::PeerMessage header = HeaderOf(channel);
  header.mutable_failure()->set_reason(std::string(channel.failure.message()));
  for (const int rank : run.operation->members) Send(rank, header);
}

void Engine::Settle() {
  for (auto entry = active_.begin(); entry != active_.end();) {
    Channel& channel = *entry->second;
    while (channel.run && channel.run->ended && *channel.run->loans == 0) {
      const Run run = *std::exchange(channel.run, std::nullopt);
      ++channel.sequence;
      run.operation->Complete(run.result);
      Advance(channel);
    }
    entry = channel.run ? std::next(entry) : active_.erase(entry);
    ForgetIfIdle(channel);
  }
}

void Engine::Tick(absl::Time now) {
  const absl::Duration timeout = peers_[rank_].timeout;
  absl::Duration shortest = timeout;
  for (size_t i = 0; i < peers_.size(); ++i) {
    shortest = std::min(shortest, peers_[i].timeout);
    if (static_cast<int>(i) != rank_ && now - peers_[i].last_heard > timeout) {
      Lose(i, "has been silent for " + absl::FormatDuration(timeout));
    }
  }
  for (const auto& [id, channel] : active_) Advance(*channel);
  SummarizeLongWaits(now);
  UpdatePresence(now);
  NoteLongWait(now);
  BreakDeadlock();
  if (now < next_heartbeat_) return;
  // Half the interval, since a tick may come late.
  next_heartbeat_ = now + shortest / (2 * kHeartbeatsPerTimeout);
  wire::PeerMessage header;
  *header.mutable_presence() = presences_[rank_];
  for (size_t i = 0; i < peers_.size(); ++i) Send(i, header);
}

void Engine::UpdatePresence(absl::Time now) {
  presences_[rank_].Clear();
  for (const auto& [id, channel] : active_) {
    Run& run = *channel->run;
    const auto awaited = [](const std::shared_ptr<Operation>& operation) {
      return operation->awaited();
    };
    if (!awaited(run.operation) &&
        std::none_of(channel->queue.begin(), channel->queue.end(), awaited)) {
      run.awaited_since.reset();
    } else if (!run.awaited_since) {
      run.awaited_since = now;
    }
    const absl::Duration waited = now - run.awaited_since.value_or(now);
    if (run.ended || run.transfer || waited == absl::ZeroDuration()) continue;
    wire::Presence::Wait& wait = *presences_[rank_].add_waits();
    wait.set_channel(id);
    wait.set_sequence(channel->sequence);
    wait.set_call(Describe(*run.announces[run.me]));
    if (waited <= peers_[rank_].timeout) continue;
    for (size_t i = 0; i < run.announces.size(); ++i) {
      if (run.Lacks(i)) wait.add_missing(run.operation->members[i]);
    }
  }
}

void Engine::NoteLongWait(absl::Time now) {
  for (const auto& [id, channel] : active_) {
    const Run& run = *channel->run;
    if (run.ended || !run.awaited_since) continue;
    std::vector<int> ranks;
    for (size_t i = 0; i < run.announces.size(); ++i) {
      const int rank = run.operation->members[i];
      // A large call may take long without waiting for anyone.
      const bool sending = run.transfer && now - peers_[rank].last_heard < kNoticeableSilence;
      if (run.Lacks(i) && !sending) ranks.push_back(rank);
    }
    if (ranks.empty()) continue;
    const std::string awaited =
        absl::StrCat(ranks.size() == 1 ? "rank " : "ranks ", absl::StrJoin(ranks, ", "));
    if (const auto line = wait_notice_.Update(now, awaited, id + channel->sequence)) {
      effects_.notes.push_back(
          absl::StrCat("rank ", rank_, " is ", *line, " in ", Describe(*run.announces[run.me])));
    }
    return;
  }
  wait_notice_.Update(now, "");
}

void Engine::BreakDeadlock() {
  const std::vector<int> ranks = FindDeadlock(presences_, rank_);
  if (ranks.empty()) return;
  const absl::Status cause =
      TimedOut("the ranks have been waiting for each other for ",
               absl::FormatDuration(peers_[rank_].timeout), ": ", DescribeWaits(presences_, ranks));
  for (const int rank : ranks) {
    const wire::Presence presence = std::exchange(presences_[rank], {});
    for (const wire::Presence::Wait& wait : presence.waits()) {
      if (wait.missing().empty()) continue;
      if (rank == rank_) Fail(channels_.at(wait.channel()), cause);
      wire::PeerMessage header;
      header.set_channel(wait.channel());
      header.set_sequence(wait.sequence());
      header.mutable_failure()->set_reason(std::string(cause.message()));
      header.mutable_failure()->set_ends_wait(true);
      Send(rank, header);
    }
  }
}

void Engine::Leave() {
  if (std::exchange(left_, true)) return;
  for (const auto& [id, channel] : active_) Advance(*channel);
  wire::PeerMessage header;
  header.mutable_leave();
  for (size_t i = 0; i < peers_.size(); ++i) Send(i, header);
}

void Engine::Send(int rank, const wire::PeerMessage& header, Payload payload) {
  if (rank == rank_ || !peers_[rank].fate.empty()) return;
  effects_.sends.emplace_back(rank, Frame{header.SerializeAsString(), std::move(payload)});
}

void Engine::SendData(Channel& channel, int member, Body body, const Payload& bytes) {
  Run& run = *channel.run;
  wire::PeerMessage header = HeaderOf(channel);
  if (body == Body::kChunk) header.mutable_chunk();
  if (body == Body::kReduced) header.mutable_reduced();
  if (body == Body::kCredit) header.mutable_credit();
  const std::shared_ptr<const void> loan = run.NewLoan(bytes);
  Payload payload;
  for (const Payload::Chunk& chunk : bytes.chunks()) payload.Append({chunk.bytes, loan});
  Send(run.operation->members[member], header, std::move(payload));
}

}  // namespace gradwire::collective
