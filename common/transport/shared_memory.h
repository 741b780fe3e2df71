// Memory that the two ends of a stream share on one host. Internal to the Transport.
//
// Large payloads go through it, while their headers still go through gRPC, which keeps their order
// and tells of a peer's death. docs/architecture.md has the handshake and the format.

#pragma once

#include <memory>
#include <optional>
#include <string>

#include "common/base/file.h"
#include "common/transport/frame.h"

namespace gradwire {

// The call's metadata that holds a MemoryOffer's text.
inline constexpr char kMemoryOfferKey[] = "gradwire-memory";
// A smaller payload is no dearer through the socket.
inline constexpr size_t kMinSharedBytes = 32 << 10;

// One end. It is used from one thread, but what it has unpacked may go anywhere, and may outlive
// it.
class SharedMemory {
 public:
  // The server's end. Null if the client is on another host, in another network namespace or of
  // another user, or if the system refuses.
  static std::unique_ptr<SharedMemory> Grant(absl::string_view offer);

  // The message that carries the frame. If there will be room once the peer has read on, and the
  // caller `may_wait`, there is none yet, and the peer will send the Bell.
  std::optional<Payload> Pack(const Frame& frame, bool may_wait);
  // Takes whatever Pack has made.
  absl::StatusOr<Frame> Unpack(const Payload& message);
  // The frames unpacked so far have been handled. Returns whether the peer waits for the Bell.
  bool Acknowledge();

  static Payload Bell();
  static bool IsBell(const Payload& message);

 private:
  friend class MemoryOffer;
  struct Region;

  SharedMemory(std::shared_ptr<Region> region, bool is_server)
      : region_(std::move(region)), out_(is_server), in_(!is_server) {}
  static std::unique_ptr<SharedMemory> Map(int file, bool is_server);

  const std::shared_ptr<Region> region_;
  const int out_;
  const int in_;
  uint64_t packed_ = 0;
  uint64_t unpacked_ = 0;
};

// A client's invitation: a socket that only its own host can reach, and a secret.
class MemoryOffer {
 public:
  // Nothing if the system refuses.
  static std::optional<MemoryOffer> Make();

  const std::string& text() const { return text_; }
  // For when the server has answered the call. Null if it has granted nothing.
  std::unique_ptr<SharedMemory> Collect() const;

 private:
  std::string text_;
  Descriptor listener_;
};

}  // namespace gradwire
