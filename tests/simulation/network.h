#pragma once

#include <functional>
#include <map>
#include <memory>
#include <random>

#include "absl/time/time.h"
#include "common/transport/frame.h"

namespace gradwire::simulation {

// Simulated time, and the seeded source of every choice.
class Timeline {
 public:
  explicit Timeline(uint64_t seed) : random_(seed) {}

  absl::Time now() const { return now_; }
  uint64_t Below(uint64_t limit) { return random_() % limit; }
  bool Chance(double probability) { return Below(1'000'000) < probability * 1e6; }
  // Mostly short, with a long tail.
  absl::Duration Delay() { return absl::Microseconds(Below(Chance(0.1) ? 100'000 : 3'000)); }

  void At(absl::Time time, std::function<void()> action) {
    agenda_.emplace(time, std::move(action));
  }
  void Soon(std::function<void()> action) { At(now_ + Delay(), std::move(action)); }
  // False if nothing is left to do.
  bool RunNext();
  void Clear() { agenda_.clear(); }

 private:
  std::mt19937_64 random_;
  absl::Time now_;
  std::multimap<absl::Time, std::function<void()>> agenda_;
};

struct Faults {
  // Chances for each message. A lost message takes its connection with it, as in TCP.
  double loss = 0;
  double duplication = 0;
  bool reordering = false;
  // The chance that neither end is told of a break.
  double silence = 0;
  // A message with a payload always breaks its connection.
  bool payloads_are_lost = false;
  // A payload is read when it is sent. That is for senders that free it once its step or view has
  // ended, which a late message or a duplicate would outlive here but not on a real stream.
  bool payloads_are_copied = false;
};

// A stream between two ends, 0 and 1. Each direction's first message arrives first, and its end
// arrives last. A payload's bytes are read only on arrival, as late as a real transport might.
class Connection : public std::enable_shared_from_this<Connection> {
 public:
  struct Listener {
    std::function<void(const Frame&)> on_frame;
    std::function<void(const absl::Status&)> on_closed;
  };

  // A message that arrives before `*cut_until` is lost, and neither end is told.
  Connection(Timeline& timeline, const Faults& faults, const absl::Time* cut_until)
      : timeline_(timeline), faults_(faults), cut_until_(cut_until) {}

  void Listen(int end, Listener listener) { ends_[end].listener = std::move(listener); }
  void Send(int from, Frame frame);
  void Close(int from, const absl::Status& status);
  // What is in flight is lost, and each end finds out in its own time.
  void Break();

 private:
  struct End {
    Listener listener;
    bool open = true;
    // Of the messages that it sends.
    absl::Time first_arrival = absl::InfinitePast();
    absl::Time last_arrival = absl::InfinitePast();
  };

  void Tell(int end, absl::Time time, const absl::Status& status);

  Timeline& timeline_;
  const Faults faults_;
  const absl::Time* const cut_until_;
  End ends_[2];
  bool broken_ = false;
};

}  // namespace gradwire::simulation
