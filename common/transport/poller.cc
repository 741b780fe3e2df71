#include "common/transport/poller.h"

#include <sched.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>

#include <algorithm>
#include <cerrno>
#include <cmath>

#include "common/base/clock.h"
#include "common/base/machine.h"
#include "common/transport/resources.h"

namespace gradwire {
namespace {

// A spin lasts a little longer than it takes to wake a process.
constexpr double kSpinSeconds = 100e-6;
// A thread that keeps the core this long is computing. It would have made way at once for a
// sleeper.
constexpr double kLongYieldSeconds = 1e-3;
constexpr int kMaxSpinPenalty = 256;
// While the channels in shared memory keep a process busy, it still looks at its sockets this
// often.
constexpr double kEventIntervalSeconds = 100e-6;
// A smaller copy takes less time than handing it to another thread.
constexpr size_t kParallelBytes = 128 << 10;

absl::Status CannotWatch() {
  return absl::UnavailableError("cannot watch a connection: " + DescribeError(errno));
}

// Calls `move` for each channel, on the pool's threads too if two or more have many `bytes`.
template <typename Bytes>
void MoveBytes(const std::vector<DirectChannel*>& channels, ThreadPool* pool, Bytes bytes,
               void (DirectChannel::*move)()) {
  const auto is_busy = [&](const DirectChannel* channel) {
    return bytes(*channel) >= kParallelBytes;
  };
  if (pool != nullptr && std::ranges::count_if(channels, is_busy) > 1)
    return pool->ParallelFor(channels.size(), [&](size_t i) { (channels[i]->*move)(); });
  for (DirectChannel* channel : channels) (channel->*move)();
}

}  // namespace

absl::StatusOr<std::unique_ptr<Poller>> Poller::Create() {
  std::unique_ptr<Poller> poller(new Poller);
  poller->epoll_ = Descriptor(epoll_create1(EPOLL_CLOEXEC));
  poller->wake_up_ = Descriptor(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK));
  // Each write to the eventfd is an edge, so it need never be read.
  epoll_event event{EPOLLIN | EPOLLET};
  if (!poller->epoll_.valid() || !poller->wake_up_.valid() ||
      epoll_ctl(poller->epoll_.get(), EPOLL_CTL_ADD, poller->wake_up_.get(), &event) != 0) {
    return CannotWatch();
  }
  return poller;
}

absl::Status Poller::Add(DirectChannel& channel) {
  Pipe& pipe = channel.pipe();
  epoll_event event{pipe.watched_events() | EPOLLET, {.ptr = &channel}};
  if (epoll_ctl(epoll_.get(), EPOLL_CTL_ADD, pipe.socket(), &event) != 0) return CannotWatch();
  channels_.push_back(&channel);
  Activate(channel);
  neighbours_ += pipe.loans() != nullptr;
  return absl::OkStatus();
}

void Poller::Activate(DirectChannel& channel) {
  if (std::ranges::find(active_, &channel) == active_.end()) active_.push_back(&channel);
}

void Poller::Remove(DirectChannel& channel) {
  std::erase(active_, &channel);
  if (std::erase(channels_, &channel) == 0) return;
  epoll_ctl(epoll_.get(), EPOLL_CTL_DEL, channel.pipe().socket(), nullptr);
  neighbours_ -= channel.pipe().loans() != nullptr;
}

void Poller::Write(ThreadPool* pool) {
  ready_.clear();
  std::ranges::copy_if(active_, std::back_inserter(ready_), &DirectChannel::can_write);
  MoveBytes(ready_, pool, std::mem_fn(&DirectChannel::unwritten_bytes), &DirectChannel::Write);
}

bool Poller::Serve(double seconds, ThreadPool* pool) {
  const double now = MonotonicSeconds();
  if (now > next_events_ && (seconds <= 0 || FindReady())) TakeEvents(0);
  if (!FindReady() && seconds > 0 && !Spin(now)) Sleep(seconds);
  woken_ = false;

  const auto bytes = [](const DirectChannel& channel) {
    return channel.unwritten_bytes() + channel.unread_bytes();
  };
  MoveBytes(ready_, pool, bytes, &DirectChannel::Transfer);
  for (DirectChannel* channel : ready_) channel->Deliver();
  return !ready_.empty();
}

void Poller::Wake() {
  if (!woken_.exchange(true) && asleep_) eventfd_write(wake_up_.get(), 1);
}

bool Poller::FindReady() {
  ready_.clear();
  std::ranges::copy_if(active_, std::back_inserter(ready_), &DirectChannel::ready);
  return !ready_.empty() || woken_;
}

// A core that goes idle takes long to wake, so even on a crowded host a short wait is better spent
// awake. There the process offers its core to the others between two looks. Spins become rare
// if they are in vain, or if one of the others keeps the core for long.
bool Poller::Spin(double now) {
  static const int cores = UsableCores();
  if (waits_without_spin_ > 0) {
    --waits_without_spin_;
    return false;
  }
  // Without neighbours, nothing tells how crowded the host is.
  const bool has_own_core = neighbours_ > 0 && neighbours_ < cores;
  if (has_own_core) active_ = channels_;
  bool is_ready = false;
  double time = now;
  while (!is_ready && time < now + kSpinSeconds) {
    if (!has_own_core) sched_yield();
    time = MonotonicSeconds();
    if (!has_own_core || time > next_events_) TakeEvents(0);
    is_ready = FindReady();
  }
  if (!has_own_core && time > now + kLongYieldSeconds) {
    waits_without_spin_ = kMaxSpinPenalty;
  } else if (is_ready) {
    spin_penalty_ /= 2;
  } else {
    waits_without_spin_ = spin_penalty_;
    spin_penalty_ = std::min(2 * spin_penalty_ + 1, kMaxSpinPenalty);
  }
  return is_ready;
}

void Poller::Sleep(double seconds) {
  // Whatever comes after the second look at the channels finds these flags set.
  asleep_ = true;
  for (DirectChannel* channel : active_) channel->PrepareToSleep();
  if (!FindReady()) {
    active_.clear();
    TakeEvents(std::ceil(1e3 * std::min(seconds, 3600.0)));
  }
  asleep_ = false;
  FindReady();
}

void Poller::TakeEvents(int milliseconds) {
  epoll_event events[64];
  const int count = epoll_wait(epoll_.get(), events, std::size(events), milliseconds);
  for (int i = 0; i < count; ++i) {
    auto* const channel = static_cast<DirectChannel*>(events[i].data.ptr);
    if (channel == nullptr) continue;
    channel->pipe().OnEvents(events[i].events);
    Activate(*channel);
  }
  next_events_ = MonotonicSeconds() + kEventIntervalSeconds;
}

}  // namespace gradwire
