#pragma once

#include <deque>
#include <functional>
#include <optional>

#include "common/transport/channel.h"

namespace gradwire {

// A stream queues the frames for one peer, and feeds them to a Channel of any kind as fast as that
// takes them. It is internal to the Transport.
class Stream final : private Channel::Receiver {
 public:
  // Each callback may be left empty.
  struct Callbacks {
    // These three are not called once the stream has begun to close.
    std::function<std::optional<Destination>(const std::string& header, size_t bytes)> place;
    std::function<void(Frame)> on_frame;
    std::function<void(const absl::Status&)> on_closed;
    // This one is called whenever the channel may have let go of a payload.
    std::function<void()> on_written;
  };

  Stream(Channel& channel, Callbacks callbacks);
  Stream(const Stream&) = delete;
  Stream& operator=(const Stream&) = delete;

  // Queues the frame according to its turn. A stream that is closing drops it, and one whose peer
  // has left more than `queue_limit` bytes unread ends with RESOURCE_EXHAUSTED.
  void Send(Frame frame, size_t queue_limit = SIZE_MAX);
  // Gives the channel as many of the queued frames as it takes.
  void Flush();
  // Drops the frames that are still queued.
  void Discard();
  void SetPaused(bool paused) { channel_.SetPaused(paused); }
  // Sends what is queued, and then closes the channel with `status`.
  void Close(const absl::Status& status);
  // Drops what is queued, and ends the channel at once.
  void Cancel();

  // Returns how long ago the stream began to close, or 0 if it has not.
  double closing_seconds() const;

 private:
  std::optional<Destination> Place(const std::string& header, size_t bytes) override;
  void OnFrame(Frame frame) override;
  void OnWritable() override;
  void OnEnded(const absl::Status& status) override;

  Channel& channel_;
  const Callbacks callbacks_;
  std::deque<Frame> queue_;
  size_t queued_bytes_ = 0;
  std::optional<absl::Status> closing_;
  double closing_since_ = 0;
};

}  // namespace gradwire
