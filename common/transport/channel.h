#pragma once

#include "common/transport/frame.h"

namespace gradwire {

// A channel carries frames between two processes, in order and in both directions. It has no queue:
// the Stream above it holds the frames that cannot leave yet. A channel may be built on another
// one, whose Receiver it then is.
//
// A channel is used only on its Transport's thread, and none of its methods blocks or calls the
// receiver. It calls the receiver while the Transport polls.
class Channel {
 public:
  class Receiver {
   public:
    virtual ~Receiver() = default;

    virtual void OnFrame(Frame frame) = 0;
    // Says that the channel may take another frame, and may have let go of an earlier payload.
    virtual void OnWritable() = 0;
    // Gives the peer's status, or the reason why the channel broke. The receiver must see to it
    // that the channel is closed, and must ignore any frame or status that follows.
    virtual void OnEnded(const absl::Status& status) = 0;
  };

  struct SendOptions {
    // The frame that will be sent next, if there is one. Two small frames may leave together.
    const Frame* next = nullptr;
    // If this is false, the channel must take the frame. A sender that is about to close, for one,
    // cannot wait for the peer to handle earlier frames.
    bool may_wait = true;
  };

  virtual ~Channel() = default;

  // The receiver must be set before the Transport next polls, and must last until it has stopped.
  void SetReceiver(Receiver& receiver) { receiver_ = &receiver; }

  // Returns whether TrySend may be called now. If not, the receiver gets OnWritable when it may.
  virtual bool writable() const = 0;
  // Takes the frame, or returns false if the peer has no room for it yet, in which case OnWritable
  // follows. A channel that has broken takes frames and drops them.
  virtual bool TrySend(const Frame& frame, const SendOptions& options) = 0;
  // Says that the frames received so far have been handled, though their payloads may be held.
  virtual void Acknowledge() = 0;
  // Ends the channel after the frames that it has taken. A server's `status` reaches the client.
  // Further calls do nothing.
  virtual void Close(const absl::Status& status) = 0;
  // Ends the channel at once. Frames that are under way may be lost.
  virtual void Cancel() = 0;

 protected:
  Receiver& receiver() const { return *receiver_; }

 private:
  Receiver* receiver_ = nullptr;
};

}  // namespace gradwire
