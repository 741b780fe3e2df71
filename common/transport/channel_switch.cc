#include "common/transport/channel_switch.h"

namespace gradwire {
namespace {

// The exchange's frames have this header, followed by the offer's text, or by kYes or kNo.
constexpr absl::string_view kMarker("\0", 1);
constexpr char kYes[] = "yes", kNo[] = "no";

}  // namespace

void ChannelSwitch::SetCarrier(absl::StatusOr<std::unique_ptr<Channel>> carrier) {
  phase_ = is_server_ ? kMayBeOffered : kSettled;
  if (!carrier.ok()) {
    receiver().OnEnded(carrier.status());
    return receiver().OnWritable();
  }
  carrier_ = *std::move(carrier);
  carrier_->SetReceiver(carrier_receiver_);
  if (cancelled_) return carrier_->Cancel();
  if (!is_server_ && open_pipe_) offer_ = MemoryOffer::Make();
  if (offer_) {
    phase_ = kAwaitingGrant;
    unsaid_ = offer_->text();
  }
  Advance();
}

bool ChannelSwitch::writable() const {
  if (phase_ < kMayBeOffered) return false;
  return current() == nullptr || ((in_memory_ || !unsaid_) && current()->writable());
}

void ChannelSwitch::Send(Frame frame) {
  if (current() != nullptr) current()->Send(std::move(frame));
}

void ChannelSwitch::SetPaused(bool paused) {
  if (current() != nullptr) current()->SetPaused(paused);
}

// The exchange needs the carrier's frames, so only a settled channel can stop at once.
void ChannelSwitch::StopReceiving() {
  if (phase_ == kSettled && current() != nullptr) current()->StopReceiving();
}

void ChannelSwitch::Close(const absl::Status& status) {
  if (!closing_) closing_ = is_server_ ? status : absl::OkStatus();
  if (phase_ >= kMayBeOffered && current() != nullptr && (in_memory_ || !unsaid_))
    current()->Close(*closing_);
}

void ChannelSwitch::Cancel() {
  cancelled_ = true;
  granted_.reset();
  for (Channel* channel : {carrier_.get(), in_memory_.get()}) {
    if (channel != nullptr) channel->Cancel();
  }
}

bool ChannelSwitch::finished() const {
  return phase_ != kDialing && (!carrier_ || carrier_->finished()) &&
         (!in_memory_ || in_memory_->finished());
}

std::optional<Destination> ChannelSwitch::CarrierReceiver::Place(const std::string& header,
                                                                 size_t bytes) {
  return owner.in_memory_ ? std::nullopt : owner.receiver().Place(header, bytes);
}

void ChannelSwitch::CarrierReceiver::OnEnded(const absl::Status& status) {
  if (owner.in_memory_) return owner.carrier_->Close(absl::OkStatus());
  owner.unsaid_.reset();
  owner.Settle(nullptr);
  owner.receiver().OnEnded(status);
  owner.Advance();
}

void ChannelSwitch::OnCarrierFrame(Frame frame) {
  if (in_memory_ || cancelled_) return;
  if (phase_ != kSettled && frame.header.starts_with(kMarker[0])) {
    Negotiate(absl::string_view(frame.header).substr(kMarker.size()));
    return Advance();
  }
  // A server may have sent frames before it saw the offer.
  if (phase_ == kMayBeOffered) phase_ = kSettled;
  receiver().OnFrame(std::move(frame));
}

void ChannelSwitch::Negotiate(absl::string_view text) {
  if (phase_ == kAwaitingCollection) return Settle(text == kYes ? std::move(granted_) : nullptr);
  if (phase_ == kAwaitingGrant) {
    Settle(text == kYes ? offer_->Collect() : nullptr);
    if (text == kYes) unsaid_ = in_memory_ ? kYes : kNo;
    return;
  }
  // A server that is closing has given the carrier its last frame already.
  if (closing_) return;
  if (open_pipe_) granted_ = GrantMemory(text);
  phase_ = granted_ ? kAwaitingCollection : kSettled;
  unsaid_ = granted_ ? kYes : kNo;
}

void ChannelSwitch::Settle(std::unique_ptr<Pipe> pipe) {
  phase_ = kSettled;
  offer_.reset();
  granted_.reset();
  if (!pipe) return;
  absl::StatusOr<std::unique_ptr<Channel>> channel = open_pipe_(std::move(pipe));
  if (channel.ok()) {
    in_memory_ = *std::move(channel);
    in_memory_->SetReceiver(receiver());
  } else if (is_server_) {
    // The client has moved already.
    receiver().OnEnded(channel.status());
  }
}

void ChannelSwitch::Advance() {
  if (unsaid_ && carrier_->writable())
    carrier_->Send({absl::StrCat(kMarker, *std::exchange(unsaid_, std::nullopt))});
  if (in_memory_ && !unsaid_) carrier_->Close(absl::OkStatus());
  if (closing_) Close(*closing_);
  if (writable()) receiver().OnWritable();
}

}  // namespace gradwire
