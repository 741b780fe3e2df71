#pragma once

#include <optional>

#include "common/transport/frame.h"

namespace gradwire {

// A channel carries frames between two processes, in order and in both directions. It takes only as
// many as it is about to send: the Stream above it holds the rest.
//
// A channel is used only on its Transport's thread, and none of its methods blocks or calls the
// receiver. It calls the receiver while the Transport polls.
class Channel {
 public:
  class Receiver {
   public:
    virtual ~Receiver() = default;

    // Returns where the payload of the frame that is arriving should be put, or nothing to leave
    // that to the channel. Not every channel asks, and none does for a small payload.
    virtual std::optional<Destination> Place(const std::string& header, size_t bytes) = 0;
    virtual void OnFrame(Frame frame) = 0;
    // Says that the channel may take another frame, and may have let go of an earlier payload.
    virtual void OnWritable() = 0;
    // Gives the peer's status, or the reason why the channel broke. The receiver must see to it
    // that the channel is closed, and must ignore any frame or status that follows.
    virtual void OnEnded(const absl::Status& status) = 0;
  };

  virtual ~Channel() = default;

  // The receiver must be set before the Transport next polls, and must last until it has stopped.
  void SetReceiver(Receiver& receiver) { receiver_ = &receiver; }

  // Returns whether Send may be called now. If not, the receiver gets OnWritable when it may.
  virtual bool writable() const = 0;
  // A channel that has broken takes frames and drops them.
  virtual void Send(Frame frame) = 0;
  // Returns the size of the payloads that it has sent and must keep until the peer has read them.
  virtual size_t lent_bytes() const { return 0; }
  // Makes the channel leave further frames unread, which in time holds up the peer, or go on.
  virtual void SetPaused(bool paused) = 0;
  // Says that the receiver wants no further frame. It ends a pause, and from now on nothing is
  // written to a Destination.
  virtual void StopReceiving() = 0;
  // Ends the channel after the frames that it has taken. A server's `status` reaches the client.
  // Further calls do nothing.
  virtual void Close(const absl::Status& status) = 0;
  // Ends the channel at once. Frames that are under way may be lost.
  virtual void Cancel() = 0;
  // Returns whether the channel has ended and has nothing under way, so that it may be destroyed.
  virtual bool finished() const = 0;

 protected:
  Receiver& receiver() const { return *receiver_; }

 private:
  Receiver* receiver_ = nullptr;
};

}  // namespace gradwire
