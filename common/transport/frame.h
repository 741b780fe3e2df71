#pragma once

#include <cstdint>
#include <string>

#include "common/base/payload.h"
#include "common/base/status.h"

namespace gradwire {

// Names a stream within one Transport, which never uses a number twice. No stream has the id 0.
using StreamId = uint64_t;

// The value of --transport. Two ends on one host share memory, unless either says kTcp.
enum class Route { kAuto, kTcp };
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
  Payload payload;
  // A queued frame overtakes those with higher turns. A frame whose turn is 0 overtakes none, and
  // none overtakes it. The turn is not sent.
  uint32_t turn = 0;

  size_t size() const { return header.size() + payload.size(); }
};

// Returns the header's length as a little-endian uint32, then the header, then the payload.
Payload EncodeFrame(const Frame& frame);

// Reverses EncodeFrame. The payload shares its bytes with `message`, and the header is not parsed.
absl::StatusOr<Frame> DecodeFrame(const Payload& message);

}  // namespace gradwire
