#include "collective/driver.h"

#include <algorithm>

#include "common/base/report.h"
#include "common/transport/resources.h"

namespace gradwire::collective {

Driver::Driver(int rank, std::unique_ptr<Transport> transport, Mesh mesh)
    : rank_(rank),
      streams_(mesh.streams),
      addresses_(mesh.addresses),
      timeout_(mesh.timeouts[rank]),
      backlog_(std::move(mesh.backlog)),
      engine_(rank, mesh.timeouts, clock_.Now()),
      transport_(std::move(transport)) {}

absl::Status Driver::Start() {
  transport_->WakeAfterWrites();
  GW_ASSIGN_OR_RETURN(thread_, StartThread([this] { Serve(); }));
  return absl::OkStatus();
}

void Driver::Submit(std::shared_ptr<Operation> operation) {
  MutexLock lock(mutex_);
  if (closing_) return operation->Complete(Refused("the process group has been closed"));
  if (streams_.size() == 1) {
    engine_.Submit(std::move(operation));
    return engine_.Settle();
  }
  submitted_.push_back(std::move(operation));
  transport_->Wake();
}

void Driver::Close() {
  std::call_once(closed_, [this] {
    {
      MutexLock lock(mutex_);
      closing_ = true;
      if (transport_) transport_->Wake();
    }
    if (thread_.joinable()) thread_.join();
  });
}

void Driver::Serve() {
  for (const Transport::Event& event : std::exchange(backlog_, {})) Dispatch(event);
  // A peer ends its stream once it has read all that this rank sent, up to its Leave.
  absl::Time next_tick = clock_.Now(), deadline = absl::InfiniteFuture();
  while (deadline == absl::InfiniteFuture() || (engine_.has_peers() && clock_.Now() < deadline)) {
    const absl::Time now = clock_.Now();
    if (now >= next_tick) {
      next_tick = now + AwakeClock::kTick;
      engine_.Tick(now);
    } else if (const auto event = transport_->Next(next_tick - now)) {
      Dispatch(*event);
    }
    std::vector<std::shared_ptr<Operation>> submitted;
    bool closing = false;
    {
      MutexLock lock(mutex_);
      submitted.swap(submitted_);
      closing = closing_;
    }
    for (std::shared_ptr<Operation>& operation : submitted) engine_.Submit(std::move(operation));
    if (closing) {
      engine_.Leave();
      deadline = std::min(deadline, now + std::min(timeout_, absl::Seconds(5)));
    }
    Flush();
  }
  transport_->Drain();
  transport_.reset();
  engine_.Settle();
}

void Driver::Dispatch(const Transport::Event& event) {
  const size_t rank = std::find(streams_.begin(), streams_.end(), event.stream) - streams_.begin();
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
    const Engine::Effects effects = engine_.TakeEffects();
    for (const std::string& note : effects.notes) Log(note);
    if (effects.sends.empty() && effects.closes.empty()) return;
    for (const auto& [rank, frame] : effects.sends) transport_->Send(streams_[rank], frame);
    for (const int rank : effects.closes) {
      transport_->Discard(streams_[rank]);
      transport_->Close(streams_[rank]);
    }
  }
}

}  // namespace gradwire::collective
