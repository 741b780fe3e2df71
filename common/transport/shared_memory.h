#pragma once

#include <memory>
#include <optional>

#include "common/base/file.h"
#include "common/transport/frame.h"

namespace gradwire {

// A smaller payload costs no more through a socket.
inline constexpr size_t kMinSharedBytes = 32 << 10;

// One end's view of the memory that two processes share, which has slots for payloads in each
// direction. The sender packs a frame into a small one that only names the slots, and gets that to
// the receiver by other means. docs/architecture.md gives the format.
//
// It is used from one thread, but a payload that it has unpacked may go to any, and may outlive it.
// It is internal to the Transport.
class SharedMemory {
 public:
  // Returns a file for both ends to map, which is not valid if the system refuses.
  static Descriptor NewFile();
  // Returns null if the file is not such a one, or cannot be mapped.
  static std::unique_ptr<SharedMemory> Map(const Descriptor& file, bool is_server);

  // Copies the payload into free slots, and returns the frame that names them. It returns the frame
  // as it is if that must travel whole: if the client has not mapped the memory, or the payload is
  // too small or too large, or there is no room. If there will be room once the peer has handled
  // earlier frames, and the caller `may_wait`, it returns nothing, and the peer will send a WakeUp.
  std::optional<Frame> Pack(const Frame& frame, bool may_wait);
  // Reverses Pack, and returns any other frame as it is. The slots are freed with the payload.
  absl::StatusOr<Frame> Unpack(Frame frame);
  // Says that the frames unpacked so far have been handled. Returns whether the peer now needs a
  // WakeUp.
  bool Acknowledge();

  static Frame WakeUp();
  static bool IsWakeUp(const Frame& frame);

 private:
  struct Region;

  SharedMemory(std::shared_ptr<Region> region, bool is_server)
      : region_(std::move(region)), out_(is_server), in_(!is_server) {}

  const std::shared_ptr<Region> region_;
  // These are the indices of the directions in which this end sends and receives.
  const int out_;
  const int in_;
  uint64_t packed_ = 0;
  uint64_t unpacked_ = 0;
};

}  // namespace gradwire
