#pragma once

#include <cstdint>
#include <string>

#include "common/base/payload.h"
#include "common/base/status.h"

namespace gradwire {

// Names a stream within one process, and is never used twice. 0 is none.
using StreamId = uint64_t;

// As --transport. Two ends on one host share memory, unless either says kTcp.
enum class Route { kAuto, kTcp };
absl::StatusOr<Route> ParseRoute(const std::string& transport);

inline constexpr char kTrainMethod[] = "/gradwire.v1.ParameterServer/Train";
inline constexpr char kStatusMethod[] = "/gradwire.v1.Monitor/Status";
inline constexpr size_t kMaxHeaderBytes = 32 << 20;
inline constexpr size_t kMaxMessageBytes = 100 << 20;

// A protobuf message whose field 15, `bytes payload`, is kept apart so that it is never copied.
struct Frame {
  // The other fields, serialized.
  std::string header;
  Payload payload;
  // While it is queued, it overtakes frames with later turns. None passes one whose turn is 0.
  uint32_t turn = 0;

  size_t size() const { return header.size() + payload.size(); }
};

// The whole message, as any protobuf library reads it.
Payload EncodeFrame(const Frame& frame);

// Takes the fields in any order. The header's own contents are not checked.
absl::StatusOr<Frame> DecodeFrame(const Payload& message);

}  // namespace gradwire
