#include "common/transport/direct_channel.h"

#include <sys/socket.h>

namespace gradwire {
namespace {

// The channel takes frames until it holds this much, so that small ones share a write.
constexpr size_t kMaxUnwrittenBytes = 128 << 10;

}  // namespace

DirectChannel::DirectChannel(std::unique_ptr<Pipe> pipe, BufferPool buffers, Watcher& watcher)
    : pipe_(std::move(pipe)), watcher_(watcher), reader_(std::in_place, std::move(buffers)) {}

bool DirectChannel::writable() const { return writer_.unwritten_bytes() < kMaxUnwrittenBytes; }

void DirectChannel::Send(Frame frame) {
  if (!writes_ended_) writer_.Add(std::move(frame), pipe_->loans());
  Activate();
}

size_t DirectChannel::lent_bytes() const {
  return pipe_ && pipe_->loans() != nullptr ? pipe_->loans()->lent_bytes() : 0;
}

void DirectChannel::Close(const absl::Status& status) {
  if (!std::exchange(writes_ended_, true)) writer_.AddEnd(status);
  StopReceiving();
}

void DirectChannel::SetPaused(bool paused) {
  paused_ = paused;
  Activate();
}

void DirectChannel::StopReceiving() {
  reader_.reset();
  Activate();
}

void DirectChannel::Activate() {
  if (pipe_) watcher_.Activate(*this);
}

bool DirectChannel::ready() const {
  return owes_writable_ || can_write() ||
         (reads() && (pipe_->readable() || (reader_ && reader_->has_work())));
}

void DirectChannel::PrepareToSleep() {
  pipe_->PrepareToSleep({.bytes = reads(), .room = writer_.unwritten_bytes() > 0});
}

void DirectChannel::Write() {
  if (!can_write()) return;
  const bool was_writable = writable();
  if (const absl::Status status = writer_.WriteTo(*pipe_); !status.ok()) {
    // A peer that has hung up may have left its status, which the reader has yet to find.
    if (!absl::IsUnavailable(status)) ended_ = status;
    writer_ = {};
    writes_ended_ = owes_writable_ = true;
  }
  owes_writable_ |= !was_writable && writable();
  // Without this, two ends that close at once would wait for each other.
  if (writes_ended_ && writer_.unwritten_bytes() == 0) shutdown(pipe_->socket(), SHUT_WR);
}

void DirectChannel::Transfer() {
  owes_writable_ |= can_write();
  Write();
  if (Loans* loans = pipe_->loans()) loans->Collect();
  if (ended_ || !reads()) return;
  if (!reader_) return DiscardInput();
  const auto place = [this](const std::string& header, size_t bytes) {
    return receiver().Place(header, bytes);
  };
  ended_ = reader_->Read(*pipe_, place, frames_);
}

void DirectChannel::DiscardInput() {
  char ignored[64 << 10];
  if (!pipe_->readable()) return;
  if (!pipe_->Read({{ignored, sizeof ignored}}, false).ok()) ended_ = absl::OkStatus();
}

void DirectChannel::Deliver() {
  for (Frame& frame : frames_) receiver().OnFrame(std::move(frame));
  frames_.clear();
  const std::optional<absl::Status> ended = std::exchange(ended_, std::nullopt);
  if (ended) {
    receiver().OnEnded(*ended);
    HangUp();
  }
  if (std::exchange(owes_writable_, false) || ended) receiver().OnWritable();
}

void DirectChannel::HangUp() {
  if (pipe_) watcher_.Remove(*this);
  pipe_.reset();
  reader_.reset();
  writer_ = {};
  writes_ended_ = true;
}

}  // namespace gradwire
