#pragma once

#include <atomic>
#include <vector>

#include "common/base/thread_pool.h"
#include "common/transport/direct_channel.h"

namespace gradwire {

// Waits for a Transport's direct channels, and has them move their bytes. Only Wake may be called
// from other threads. It is internal to the Transport.
//
// It looks only at the active channels, so that a wait costs no more with many idle peers. A
// channel turns inactive when the process sleeps, since from then on its socket tells of any news.
class Poller final : public DirectChannel::Watcher {
 public:
  // Fails if the process has no descriptors left.
  static absl::StatusOr<std::unique_ptr<Poller>> Create();

  absl::Status Add(DirectChannel& channel);
  void Activate(DirectChannel& channel) override;
  void Remove(DirectChannel& channel) override;

  // Has the channels write what they can. With a `pool`, those with much to copy do so side by
  // side.
  void Write(ThreadPool* pool);
  // Waits at most this long for a channel to be ready, or for Wake. Then it serves each channel
  // that is ready, and returns whether there was one.
  bool Serve(double seconds, ThreadPool* pool);
  void Wake();

 private:
  Poller() = default;

  // Lists the channels that are ready, and returns whether there is one or Wake has been called.
  bool FindReady();
  bool Spin(double now);
  void Sleep(double seconds);
  void TakeEvents(int milliseconds);

  Descriptor epoll_;
  Descriptor wake_up_;
  std::atomic<bool> woken_ = false;
  std::atomic<bool> asleep_ = false;

  std::vector<DirectChannel*> channels_;
  std::vector<DirectChannel*> active_;
  std::vector<DirectChannel*> ready_;
  double next_events_ = 0;

  // This many of the channels are to processes on this host.
  int neighbours_ = 0;
  // After a spin in vain, this many waits go without one. The penalty doubles each time.
  int waits_without_spin_ = 0;
  int spin_penalty_ = 0;
};

}  // namespace gradwire
