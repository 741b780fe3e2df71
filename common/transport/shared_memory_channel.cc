#include "common/transport/shared_memory_channel.h"

namespace gradwire {

SharedMemoryChannel::SharedMemoryChannel(Channel& carrier, std::unique_ptr<SharedMemory> memory)
    : carrier_(carrier), memory_(std::move(memory)) {
  carrier_.SetReceiver(*this);
}

SharedMemoryChannel::SharedMemoryChannel(Channel& carrier, MemoryOffer offer)
    : carrier_(carrier), offer_(std::move(offer)) {
  carrier_.SetReceiver(*this);
}

bool SharedMemoryChannel::TrySend(const Frame& frame, const SendOptions& options) {
  if (!memory_) return carrier_.TrySend(frame, options);
  // A large frame may have to wait for room, so the carrier must not hold this one back for it.
  const bool next_is_small = options.next != nullptr && options.next->size() < kMinSharedBytes;
  // Slots cannot be taken back, so the carrier must not refuse the frame that names them.
  const SendOptions carried{.next = next_is_small ? options.next : nullptr, .may_wait = false};
  if (frame.size() < kMinSharedBytes) return carrier_.TrySend(frame, carried);
  const std::optional<Frame> packed = memory_->Pack(frame, options.may_wait);
  return packed && carrier_.TrySend(*packed, carried);
}

void SharedMemoryChannel::Acknowledge() {
  if (memory_ && memory_->Acknowledge()) owes_wake_up_ = true;
  SendWakeUpIfOwed();
}

void SharedMemoryChannel::SendWakeUpIfOwed() {
  if (owes_wake_up_ && carrier_.writable())
    owes_wake_up_ = !carrier_.TrySend(SharedMemory::WakeUp(), {});
}

void SharedMemoryChannel::OnFrame(Frame frame) {
  if (offer_) memory_ = offer_->Collect();
  offer_.reset();
  if (!memory_) return receiver().OnFrame(std::move(frame));
  if (SharedMemory::IsWakeUp(frame)) return receiver().OnWritable();
  absl::StatusOr<Frame> unpacked = memory_->Unpack(std::move(frame));
  if (!unpacked.ok()) return receiver().OnEnded(unpacked.status());
  receiver().OnFrame(*std::move(unpacked));
}

void SharedMemoryChannel::OnWritable() {
  SendWakeUpIfOwed();
  receiver().OnWritable();
}

}  // namespace gradwire
