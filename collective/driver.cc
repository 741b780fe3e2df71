#include "collective/driver.h"

#include <algorithm>

#include "common/base/report.h"

namespace gradwire::collective {

Driver::Driver(int rank, std::unique_ptr<Transport> transport, Mesh mesh)
    : rank_(rank),
      streams_(mesh.streams),
      addresses_(mesh.addresses),
      timeout_(mesh.timeouts[rank]),
      backlog_(std::move(mesh.backlog)),
      engine_(rank, mesh.timeouts, clock_.Now()),
      transport_(std::move(transport)),
      loop_({.turn = std::bind_front(&Driver::Turn, this),
             .interrupt = [this] { transport_->Wake(); },
             .finish = [this] { Finish(); }}) {}

absl::Status Driver::Start() {
  transport_->WakeAfterWrites();
  transport_->ReceiveInPlace([this](StreamId stream, const std::string& header, size_t bytes) {
    const size_t rank = RankOf(stream);
    return rank < streams_.size() ? engine_.Place(rank, header, bytes) : std::nullopt;
  });
  for (const Transport::Event& event : std::exchange(backlog_, {})) Dispatch(event);
  return loop_.Start();
}

void Driver::Submit(std::shared_ptr<Operation> operation) {
  {
    MutexLock lock(mutex_);
    if (closing_) return operation->Complete(Refused("the process group has been closed"));
    if (streams_.size() == 1) {
      engine_.Submit(std::move(operation));
      return engine_.Settle();
    }
    submitted_.push_back(std::move(operation));
  }
  loop_.Notify();
}

bool Driver::Await(Operation& operation, absl::Duration timeout) {
  const auto is_complete = [&] { return operation.result() != nullptr; };
  if (is_complete() || timeout <= absl::ZeroDuration()) return is_complete();
  ++operation.waiters;
  loop_.Await(is_complete, MonotonicSeconds() + absl::ToDoubleSeconds(timeout));
  if (!is_complete()) operation.last_wait = MonotonicSeconds();
  --operation.waiters;
  return is_complete();
}

void Driver::Close() {
  std::call_once(closed_, [this] {
    {
      MutexLock lock(mutex_);
      closing_ = true;
    }
    loop_.Notify();
    loop_.Join();
  });
}

bool Driver::Turn(double seconds) {
  const absl::Time now = clock_.Now();
  const bool has_submitted = TakeSubmissions(now);
  if (now >= next_tick_) {
    next_tick_ = now + AwakeClock::kTick;
    engine_.Tick(now);
  } else if (!has_submitted) {
    const auto event = transport_->Next(std::min(absl::Seconds(seconds), next_tick_ - now));
    if (event) Dispatch(*event);
  }
  Flush();
  // A peer ends its stream once it has read all that this rank sent, up to its Leave.
  return !leave_by_ || (engine_.has_peers() && now < *leave_by_);
}

bool Driver::TakeSubmissions(absl::Time now) {
  std::vector<std::shared_ptr<Operation>> submitted;
  bool leaves = false;
  {
    MutexLock lock(mutex_);
    submitted.swap(submitted_);
    leaves = closing_ && !leave_by_;
  }
  for (std::shared_ptr<Operation>& operation : submitted) engine_.Submit(std::move(operation));
  if (leaves) {
    engine_.Leave();
    leave_by_ = now + std::min(timeout_, absl::Seconds(5));
  }
  return leaves || !submitted.empty();
}

void Driver::Finish() {
  transport_->Drain();
  transport_.reset();
  engine_.Settle();
}

size_t Driver::RankOf(StreamId stream) const {
  return std::ranges::find(streams_, stream) - streams_.begin();
}

void Driver::Dispatch(const Transport::Event& event) {
  const size_t rank = RankOf(event.stream);
  if (rank == streams_.size()) {
    transport_->Close(event.stream, Refused("the process group is complete"));
  } else if (event.kind == Transport::Event::kFrame) {
    engine_.Received(clock_.Now(), rank, event.frame);
  } else {
    engine_.Closed(rank);
  }
}

// Sending can end a loan, and so a call, which lets the next one begin and send.
void Driver::Flush() {
  while (true) {
    engine_.Settle();
    Engine::Effects effects = engine_.TakeEffects();
    for (const std::string& note : effects.notes) Log(note);
    if (effects.sends.empty() && effects.closes.empty()) return;
    for (auto& [rank, frame] : effects.sends) transport_->Send(streams_[rank], std::move(frame));
    for (const int rank : effects.closes) {
      transport_->Discard(streams_[rank]);
      transport_->Close(streams_[rank]);
    }
    transport_->Flush();
  }
}

}  // namespace gradwire::collective
