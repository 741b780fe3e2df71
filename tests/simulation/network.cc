#include "tests/simulation/network.h"

#include <algorithm>

namespace gradwire::simulation {

bool Timeline::RunNext() {
  if (agenda_.empty()) return false;
  const auto next = agenda_.extract(agenda_.begin());
  now_ = next.key();
  next.mapped()();
  return true;
}

void Connection::Send(int from, Frame frame) {
  End& sender = ends_[from];
  if (!sender.open || broken_) return;
  if (faults_.payloads_are_copied) frame.payload = frame.payload.Copy();
  const bool first = sender.first_arrival == absl::InfinitePast();
  for (int copies = !first && timeline_.Chance(faults_.duplication) ? 2 : 1; copies > 0; --copies) {
    const absl::Time arrival =
        std::max(timeline_.now() + timeline_.Delay(),
                 faults_.reordering ? sender.first_arrival : sender.last_arrival);
    if (first) sender.first_arrival = arrival;
    sender.last_arrival = std::max(sender.last_arrival, arrival);
    timeline_.At(arrival, [this, alive = shared_from_this(), to = 1 - from, frame] {
      if (timeline_.now() < *cut_until_) broken_ = true;
      if (timeline_.Chance(faults_.loss) ||
          (faults_.payloads_are_lost && frame.payload.size() > 0)) {
        if (timeline_.Chance(faults_.silence)) broken_ = true;
        Break();
      }
      if (!broken_ && ends_[to].open) ends_[to].listener.on_frame(*DecodeFrame(EncodeFrame(frame)));
    });
  }
}

void Connection::Close(int from, const absl::Status& status) {
  if (!std::exchange(ends_[from].open, false) || broken_) return;
  const absl::Time arrival =
      std::max(timeline_.now() + timeline_.Delay(), ends_[from].last_arrival);
  timeline_.At(arrival, [this, alive = shared_from_this(), to = 1 - from, status] {
    // A status cannot arrive behind a message that was lost.
    if (!broken_) Tell(to, timeline_.now(), status);
  });
}

void Connection::Break() {
  if (std::exchange(broken_, true)) return;
  if (timeline_.now() < *cut_until_) return;
  for (const int end : {0, 1}) {
    Tell(end, timeline_.now() + timeline_.Delay(), absl::UnavailableError("the connection broke"));
  }
}

void Connection::Tell(int end, absl::Time time, const absl::Status& status) {
  timeline_.At(time, [this, alive = shared_from_this(), end, status] {
    if (std::exchange(ends_[end].open, false)) ends_[end].listener.on_closed(status);
  });
}

}  // namespace gradwire::simulation
