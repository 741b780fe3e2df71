// Moving the data of one call, once its members agree. Members are named by their position.

#pragma once

#include <functional>
#include <memory>
#include <vector>

#include "collective/agreement.h"
#include "collective/scattered.h"

namespace gradwire::collective {

// A chunk stays in the cache from its arrival until it has been combined and sent on.
inline constexpr size_t kChunkBytes = 512 << 10;

using Body = wire::PeerMessage::BodyCase;

struct TransferSetup {
  const Agreement& agreement;
  const std::vector<int>& ranks;
  int me;
  // Only those of an all-reduce may have several pieces.
  Scattered input;
  Scattered output;
  // Sends a Chunk, Reduced or Credit. The call does not complete while the bytes are in use.
  std::function<void(int member, Body body, const Payload& bytes)> send;

  int size() const { return agreement.size(); }
  ByteRange Part(int from, int to) const {
    return PartFor(*agreement.announces[from], ranks, from, to);
  }
};

class Transfer {
 public:
  virtual ~Transfer() = default;

  // Returns the memory in which the member's next message is to be received. It is empty unless
  // such a message has its place in the output.
  virtual Scattered Place(int member, Body body, size_t bytes) const = 0;
  // An error means that the member broke the protocol.
  virtual absl::Status Receive(int member, Body body, const Payload& payload) = 0;
  // The transfer is done when it awaits nobody.
  virtual bool Awaits(int member) const = 0;
};

// These begin sending at once.
std::unique_ptr<Transfer> StartCopy(const TransferSetup& setup);
std::unique_ptr<Transfer> StartReduction(const TransferSetup& setup);

// The `index`th of `count` nearly equal segments of `bytes`, cut at cache lines. If those would be
// small, only the first few have any bytes, so that not every two members exchange messages.
inline ByteRange SegmentOf(size_t bytes, int index, int count) {
  constexpr size_t kMinSegmentBytes = 64 << 10;
  const size_t each = std::max(kMinSegmentBytes, ((bytes + count - 1) / count + 63) / 64 * 64);
  const size_t offset = std::min(bytes, each * index);
  return {offset, std::min(each, bytes - offset)};
}

}  // namespace gradwire::collective
