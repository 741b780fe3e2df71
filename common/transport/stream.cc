#include "common/transport/stream.h"

#include "common/base/clock.h"
#include "common/base/report.h"

namespace gradwire {
namespace {

// Every frame counts for a little more than its size, so that a queue of tiny ones is bounded too.
size_t QueuedSize(const Frame& frame) { return frame.size() + 256; }

}  // namespace

Stream::Stream(Channel& channel, Callbacks callbacks)
    : channel_(channel), callbacks_(std::move(callbacks)) {
  channel_.SetReceiver(*this);
}

void Stream::Send(Frame frame, size_t queue_limit) {
  if (closing_) return;
  auto place = queue_.end();
  while (frame.turn != 0 && place != queue_.begin() && place[-1].turn > frame.turn) --place;
  queued_bytes_ += QueuedSize(frame);
  queue_.insert(place, std::move(frame));
  if (queued_bytes_ + channel_.lent_bytes() <= queue_limit) return;
  Discard();
  OnEnded(Exhausted("the peer left more than ", FormatBytes(queue_limit), " unread"));
}

void Stream::Flush() {
  while (!queue_.empty()) {
    if (!channel_.writable()) return;
    Frame frame = std::move(queue_.front());
    queue_.pop_front();
    queued_bytes_ -= QueuedSize(frame);
    frame.followed = !queue_.empty();
    channel_.Send(std::move(frame));
  }
  if (closing_) channel_.Close(*closing_);
}

void Stream::Discard() {
  queue_.clear();
  queued_bytes_ = 0;
}

void Stream::Close(const absl::Status& status) {
  if (closing_) return;
  closing_ = status;
  closing_since_ = MonotonicSeconds();
  channel_.StopReceiving();
  Flush();
}

void Stream::Cancel() {
  Discard();
  channel_.Cancel();
  Close(absl::CancelledError());
}

double Stream::closing_seconds() const {
  return closing_ ? MonotonicSeconds() - closing_since_ : 0;
}

std::optional<Destination> Stream::Place(const std::string& header, size_t bytes) {
  return !closing_ && callbacks_.place ? callbacks_.place(header, bytes) : std::nullopt;
}

void Stream::OnFrame(Frame frame) {
  if (!closing_ && callbacks_.on_frame) callbacks_.on_frame(std::move(frame));
}

void Stream::OnWritable() {
  Flush();
  if (callbacks_.on_written) callbacks_.on_written();
}

void Stream::OnEnded(const absl::Status& status) {
  if (!closing_ && callbacks_.on_closed) callbacks_.on_closed(status);
  Close(status);
}

}  // namespace gradwire
