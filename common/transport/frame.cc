#include "common/transport/frame.h"

#include "common/base/fingerprint.h"
#include "common/base/flags.h"

namespace gradwire {
namespace {

constexpr uint32_t kFollowedBit = 1u << 31;

}  // namespace

absl::StatusOr<Route> ParseRoute(const std::string& transport) {
  GW_RETURN_IF_ERROR(CheckChoice("transport", transport, {"auto", "tcp", "grpc"}));
  return transport == "tcp" ? Route::kTcp : transport == "grpc" ? Route::kGrpc : Route::kAuto;
}

absl::Status HeaderTooLarge() {
  return Exhausted("a message holds at most ", kMaxHeaderBytes, " bytes beside its payload");
}

absl::Status MessageTooLarge() {
  return Exhausted("a message holds at most ", kMaxMessageBytes, " bytes");
}

Payload EncodeFrame(const Frame& frame) {
  const uint32_t header_bytes = frame.header.size() | (frame.followed ? kFollowedBit : 0);
  Payload message;
  message.AppendCopy(absl::StrCat(AsBytes(absl::MakeSpan(&header_bytes, 1)), frame.header));
  for (const Payload::Chunk& chunk : frame.payload.chunks()) message.Append(chunk);
  return message;
}

absl::StatusOr<Frame> DecodeFrame(const Payload& message) {
  PayloadReader reader(message);
  uint32_t header_bytes = 0;
  if (reader.remaining() < sizeof header_bytes)
    return Invalid("malformed message: it is too short to hold the length of its header");
  reader.CopyTo(&header_bytes, sizeof header_bytes);
  const bool followed = (header_bytes & kFollowedBit) != 0;
  header_bytes &= ~kFollowedBit;
  if (header_bytes > reader.remaining()) {
    return Invalid("malformed message: its header claims ", header_bytes, " bytes, but only ",
                   reader.remaining(), " follow");
  }
  if (header_bytes > kMaxHeaderBytes) return HeaderTooLarge();
  Frame frame{.header = std::string(header_bytes, '\0'), .followed = followed};
  reader.CopyTo(frame.header.data(), header_bytes);
  frame.payload = reader.Take(reader.remaining());
  return frame;
}

}  // namespace gradwire
