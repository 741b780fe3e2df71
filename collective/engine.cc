#include "collective/engine.h"

#include <algorithm>

#include "absl/strings/str_join.h"
#include "collective/combine.h"
#include "collective/deadlock.h"
#include "common/base/report.h"
#include "common/plan/limits.h"
#include "common/tensor/host_memory.h"

namespace gradwire::collective {
namespace {

// A call whose members each send no more than this in all takes one message between each two.
constexpr size_t kEagerBytes = 128 << 10;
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
  if (agreement.root >= 0) result.note = agreement.announces[agreement.root].note();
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

absl::Status FinishEagerly(const TransferSetup& setup, const std::vector<Payload>& parts) {
  for (int i = 0; i < setup.size(); ++i) {
    if (parts[i].size() != setup.Part(i, setup.me).size) {
      return Invalid("rank ", setup.ranks[i], " announced another size than it sent");
    }
  }
  if (IsReduction(setup.agreement.kind)) {
    Combine(setup.agreement.type, setup.agreement.op, parts, setup.output);
    return absl::OkStatus();
  }
  size_t written = 0;
  for (const Payload& part : parts) {
    setup.output.Write(written, part);
    written += part.size();
  }
  return absl::OkStatus();
}

wire::PeerMessage FailureOf(uint64_t channel, uint64_t sequence, const absl::Status& cause) {
  wire::PeerMessage header;
  header.set_channel(channel);
  header.set_sequence(sequence);
  header.mutable_failure()->set_reason(std::string(cause.message()));
  return header;
}

}  // namespace

Engine::Engine(int rank, const std::vector<absl::Duration>& timeouts, absl::Time now)
    : rank_(rank), presences_(timeouts.size()), next_heartbeat_(now) {
  for (const absl::Duration timeout : timeouts) peers_.push_back({timeout, now});
}

Engine::Channel& Engine::ChannelOf(uint64_t id) {
  if (const auto found = channels_.find(id); found != channels_.end()) return found->second;
  return channels_.emplace(id, Channel{id, first_sequence_}).first->second;
}

// A channel that is not broken has had every member's announcement of each call that has ended.
void Engine::ForgetIfIdle(const Channel& channel) {
  if (channel.run || !channel.held.empty() || channel.broken_at != UINT64_MAX) return;
  first_sequence_ = std::max(first_sequence_, channel.sequence);
  const uint64_t id = channel.id;
  channels_.erase(id);
}

void Engine::Submit(std::shared_ptr<Operation> operation) {
  Channel& channel = ChannelOf(operation->channel);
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
  Channel& channel = ChannelOf(header.channel());
  header.set_sequence(channel.numbers.Translate(rank, header));
  if (header.has_failure()) {
    Break(channel, header.sequence(), absl::AbortedError(Printable(header.failure().reason())));
  } else {
    peer.held_bytes += bytes;
    channel.held.push_back({rank, std::move(header), frame.payload, bytes});
  }
  Advance(channel);
  ForgetIfIdle(channel);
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
                             Describe(*run.announces[run.me]), " (", WhoDidWhat(run), ")")));
  }
  const auto awaits_anyone = [&] {
    for (size_t i = 0; i < run.announces.size(); ++i) {
      if (run.Awaits(i)) return true;
    }
    return false;
  };
  if (!run.transfer && !awaits_anyone()) {
    OnAllAnnounced(channel);
    Deliver(channel);
  }
  run.ended |= !awaits_anyone();
  if (run.ended) return;
  if (const absl::Status status = CheckPeersAreThere(run); !status.ok()) Fail(channel, status);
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

  Announce& announce = run.announces[run.me].emplace(operation.announce);
  if (operation.input) SetSpec(*operation.input, *announce.mutable_input());
  if (operation.output) SetSpec(*operation.output, *announce.mutable_output());
  if (channel.sequence >= channel.broken_at) return;
  // A call that makes no sense is announced all the same, so that every member hears why.
  std::vector<ByteRange> parts(ranks.size());
  size_t bytes = 0;
  if (CheckAnnounce(announce, ranks, run.me).ok()) {
    for (size_t i = 0; i < ranks.size(); ++i) {
      parts[i] = PartFor(announce, ranks, run.me, i);
      if (ranks[i] != rank_ || ranks.size() == 1) bytes += parts[i].size;
    }
  }
  announce.set_eager(std::max(bytes, parts[run.me].size) <= kEagerBytes);

  wire::PeerMessage header;
  *header.mutable_announce() = announce;
  for (size_t i = 0; i < ranks.size(); ++i) {
    // Copied, since the result may overwrite the input before these have been sent.
    Payload part;
    if (announce.eager() && parts[i].size > 0)
      part =
          MemoryOf(operation.input, operation).Slice(parts[i].offset, parts[i].size).Lend().Copy();
    if (ranks[i] == rank_) {
      run.parts[i] = std::move(part);
      continue;
    }
    header.set_channel(channel.id);
    header.set_sequence(channel.sequence);
    Send(ranks[i], header, std::move(part));
  }
}

void Engine::Deliver(Channel& channel) {
  for (Held& held : std::exchange(channel.held, {})) {
    const uint64_t sequence = held.header.sequence();
    Run* run = channel.run && sequence == channel.sequence ? &*channel.run : nullptr;
    const bool stale =
        sequence < channel.sequence || sequence >= channel.broken_at || (run && run->ended);
    if (!stale && (run == nullptr || (!run->transfer && !held.header.has_announce()))) {
      channel.held.push_back(std::move(held));
      continue;
    }
    peers_[held.rank].held_bytes -= held.bytes;
    if (stale) continue;
    const std::vector<int>& ranks = run->operation->members;
    const size_t member = std::find(ranks.begin(), ranks.end(), held.rank) - ranks.begin();
    if (member == ranks.size()) continue;
    if (!run->transfer) {
      run->announces[member] = held.header.announce();
      run->parts[member] = std::move(held.payload);
    } else if (auto status = run->transfer->Receive(member, held.header.body_case(), held.payload);
               !status.ok()) {
      Fail(channel, Annotate(status, absl::StrCat("rank ", held.rank, " broke the protocol")));
    }
  }
}

void Engine::OnAllAnnounced(Channel& channel) {
  Run& run = *channel.run;
  const Operation& operation = *run.operation;
  std::vector<Announce> announces;
  announces.reserve(run.announces.size());
  for (const std::optional<Announce>& announce : run.announces) announces.push_back(*announce);
  const absl::StatusOr<Agreement> agreement = Agree(std::move(announces), operation.members);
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
  } else if (const absl::Status status = FinishEagerly(setup, run.parts); !status.ok()) {
    Fail(channel, status);
  }
}

absl::Status Engine::CheckPeersAreThere(const Run& run) const {
  const std::vector<int>& ranks = run.operation->members;
  std::vector<std::string> gone;
  for (size_t i = 0; i < ranks.size(); ++i) {
    const std::string& fate = peers_[ranks[i]].fate;
    if (!fate.empty() && run.Awaits(i)) gone.push_back(absl::StrCat("rank ", ranks[i], " ", fate));
  }
  if (gone.empty()) return absl::OkStatus();
  return absl::UnavailableError(
      absl::StrCat(absl::StrJoin(gone, "; "), " (", WhoDidWhat(run), ")"));
}

std::string Engine::WhoDidWhat(const Run& run) {
  const std::vector<int>& ranks = run.operation->members;
  std::vector<std::string> doing(ranks.size(), "has not made the call");
  for (size_t i = 0; i < ranks.size(); ++i) {
    if (run.announces[i]) doing[i] = Describe(*run.announces[i]);
  }
  return ListByRank(ranks, doing);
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
  for (const int rank : run.operation->members)
    Send(rank, FailureOf(channel.id, channel.sequence, channel.failure));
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
    if (run.ended || run.transfer || now - run.awaited_since.value_or(now) <= peers_[rank_].timeout)
      continue;
    wire::Presence::Wait& wait = *presences_[rank_].add_waits();
    wait.set_channel(id);
    wait.set_sequence(channel->sequence);
    wait.set_call(Describe(*run.announces[run.me]));
    for (size_t i = 0; i < run.announces.size(); ++i) {
      if (run.Awaits(i)) wait.add_missing(run.operation->members[i]);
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
      if (run.Awaits(i) && !sending) ranks.push_back(rank);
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
      if (rank == rank_) Fail(ChannelOf(wait.channel()), cause);
      wire::PeerMessage header = FailureOf(wait.channel(), wait.sequence(), cause);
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
  wire::PeerMessage header;
  header.set_channel(channel.id);
  header.set_sequence(channel.sequence);
  if (body == Body::kChunk) header.mutable_chunk();
  if (body == Body::kReduced) header.mutable_reduced();
  if (body == Body::kCredit) header.mutable_credit();
  ++*run.loans;
  const std::shared_ptr<const void> loan(nullptr,
                                         [loans = run.loans, bytes](const void*) { --*loans; });
  Payload payload;
  for (const Payload::Chunk& chunk : bytes.chunks()) payload.Append({chunk.bytes, loan});
  Send(run.operation->members[member], header, std::move(payload));
}

}  // namespace gradwire::collective
