#pragma once

#include <memory>
#include <optional>

#include "common/transport/channel.h"
#include "common/transport/memory_offer.h"

namespace gradwire {

// A channel between two processes on one host, which moves large payloads through shared memory.
// The headers and the small frames go through another channel, the carrier, which keeps them in
// order and tells of the peer's death. It is internal to the Transport.
class SharedMemoryChannel final : public Channel, private Channel::Receiver {
 public:
  // Makes the server's end, with the memory that it has granted.
  SharedMemoryChannel(Channel& carrier, std::unique_ptr<SharedMemory> memory);
  // Makes the client's end, which learns with the server's first frame whether its offer was taken.
  // Until then, and for good if it was not, all frames go through the carrier as they are.
  SharedMemoryChannel(Channel& carrier, MemoryOffer offer);

  bool writable() const override { return carrier_.writable(); }
  bool TrySend(const Frame& frame, const SendOptions& options) override;
  void Acknowledge() override;
  void Close(const absl::Status& status) override { carrier_.Close(status); }
  void Cancel() override { carrier_.Cancel(); }

 private:
  void OnFrame(Frame frame) override;
  void OnWritable() override;
  void OnEnded(const absl::Status& status) override { receiver().OnEnded(status); }
  void SendWakeUpIfOwed();

  Channel& carrier_;
  std::optional<MemoryOffer> offer_;
  std::unique_ptr<SharedMemory> memory_;
  bool owes_wake_up_ = false;
};

}  // namespace gradwire
