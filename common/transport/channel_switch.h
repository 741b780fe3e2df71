#pragma once

#include <functional>
#include <memory>

#include "common/transport/channel.h"
#include "common/transport/memory_offer.h"

namespace gradwire {

// A stream's channel, whichever that turns out to be. It begins on the carrier, which is the
// channel over TCP. If the two ends can share memory, it moves there and closes the carrier. It is
// internal to the Transport.
//
// The client's first frame offers memory, and the server's answer says whether it has granted any.
// If so, the client says whether it has collected it. Each end holds its own frames back while it
// waits for the other, so that none is overtaken.
class ChannelSwitch final : public Channel {
 public:
  using OpenPipe = std::function<absl::StatusOr<std::unique_ptr<Channel>>(std::unique_ptr<Pipe>)>;

  // `open_pipe` makes the channel in shared memory. If it is empty, this end shares none.
  ChannelSwitch(bool is_server, OpenPipe open_pipe)
      : is_server_(is_server), open_pipe_(std::move(open_pipe)) {}

  // A client has no carrier until it has dialed. An error says why it will get none.
  void SetCarrier(absl::StatusOr<std::unique_ptr<Channel>> carrier);

  bool writable() const override;
  void Send(Frame frame) override;
  size_t lent_bytes() const override { return in_memory_ ? in_memory_->lent_bytes() : 0; }
  void SetPaused(bool paused) override;
  void StopReceiving() override;
  void Close(const absl::Status& status) override;
  void Cancel() override;
  bool finished() const override;

 private:
  enum Phase {
    kDialing,
    // The client or the server has spoken, and waits for the other.
    kAwaitingGrant,
    kAwaitingCollection,
    // Frames go through the carrier. A server in kMayBeOffered has received none yet.
    kMayBeOffered,
    kSettled,
  };

  // Hears the carrier for as long as that counts.
  struct CarrierReceiver final : Receiver {
    explicit CarrierReceiver(ChannelSwitch& to) : owner(to) {}
    std::optional<Destination> Place(const std::string& header, size_t bytes) override;
    void OnFrame(Frame frame) override { owner.OnCarrierFrame(std::move(frame)); }
    void OnWritable() override { owner.Advance(); }
    void OnEnded(const absl::Status& status) override;

    ChannelSwitch& owner;
  };

  Channel* current() const { return in_memory_ ? in_memory_.get() : carrier_.get(); }
  void OnCarrierFrame(Frame frame);
  // Takes the other end's part of the exchange, without its marker.
  void Negotiate(absl::string_view text);
  void Settle(std::unique_ptr<Pipe> pipe);
  // Says and closes what is due, and tells the receiver if it may send.
  void Advance();

  const bool is_server_;
  const OpenPipe open_pipe_;
  CarrierReceiver carrier_receiver_{*this};
  std::unique_ptr<Channel> carrier_;
  std::unique_ptr<Channel> in_memory_;

  Phase phase_ = kDialing;
  std::optional<MemoryOffer> offer_;
  std::unique_ptr<Pipe> granted_;
  // This end's next part of the exchange waits here for the carrier to be writable.
  std::optional<std::string> unsaid_;
  std::optional<absl::Status> closing_;
  bool cancelled_ = false;
};

}  // namespace gradwire
