#pragma once

#include <cstdint>
#include <string>

#include "absl/types/span.h"
#include "common/base/payload.h"
#include "common/base/status.h"

namespace gradwire {

// Names a stream within one Transport, which never uses a number twice. No stream has the id 0.
using StreamId = uint64_t;

// The value of --transport, which says what may carry a stream's frames. Of two ends, the one with
// the later value decides.
enum class Route {
  // Shared memory if the ends are on one host, and otherwise as kTcp.
  kAuto,
  // Plain TCP unless the frames must be encrypted, and otherwise gRPC.
  kTcp,
  kGrpc,
};
absl::StatusOr<Route> ParseRoute(const std::string& transport);

inline constexpr char kTrainMethod[] = "/gradwire.wire.ParameterServer/Train";
inline constexpr char kStatusMethod[] = "/gradwire.v1.Monitor/Status";
inline constexpr size_t kMaxHeaderBytes = 32 << 20;
inline constexpr size_t kMaxMessageBytes = 100 << 20;

// A frame is what one process sends to another: a small header, and a payload that is not copied.
struct Frame {
  // The header is a serialized protobuf message, so it never begins with a zero byte. A channel may
  // use such headers for frames of its own.
  std::string header;
  // A chunk with no owner that lies in shareable memory may be read where it is, long after the
  // frame has left. So the sender must not change it until the receiver has no more use for it.
  Payload payload;
  // A queued frame overtakes those with higher turns. A frame whose turn is 0 overtakes none, and
  // none overtakes it. The turn is not sent.
  uint32_t turn = 0;
  // The sender had a further frame queued when this one left. Its Transport sets this.
  bool followed = false;

  size_t size() const { return header.size() + payload.size(); }
};

// The memory in which a receiver wants an arriving payload. The frame's payload then lies there.
struct Destination {
  // Together they have the payload's size.
  std::vector<absl::Span<char>> pieces;
  // The channel holds on to this for as long as it may write to the pieces.
  std::shared_ptr<const void> owner;
  // The pieces are not in the cache, and would have left it again before they are read.
  bool bypass_cache = false;
};

absl::Status HeaderTooLarge();
absl::Status MessageTooLarge();

// Returns the frame as a message of gRPC: the header's length as a little-endian uint32 whose top
// bit is `followed`, then the header, then the payload.
Payload EncodeFrame(const Frame& frame);

// Reverses EncodeFrame. The payload shares its bytes with `message`, and the header is not parsed.
absl::StatusOr<Frame> DecodeFrame(const Payload& message);

}  // namespace gradwire
