#include "common/transport/frame.h"

#include "common/base/fingerprint.h"
#include "common/base/flags.h"

namespace gradwire {

absl::StatusOr<Route> ParseRoute(const std::string& transport) {
  GW_RETURN_IF_ERROR(CheckChoice("transport", transport, {"auto", "tcp"}));
  return transport == "tcp" ? Route::kTcp : Route::kAuto;
}

Payload EncodeFrame(const Frame& frame) {
  const uint32_t header_bytes = frame.header.size();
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
  if (header_bytes > reader.remaining()) {
    return Invalid("malformed message: its header claims ", header_bytes, " bytes, but only ",
                   reader.remaining(), " follow");
  }
  if (header_bytes > kMaxHeaderBytes)
    return Exhausted("a message holds at most ", kMaxHeaderBytes, " bytes beside its payload");
  Frame frame{std::string(header_bytes, '\0')};
  reader.CopyTo(frame.header.data(), header_bytes);
  frame.payload = reader.Take(reader.remaining());
  return frame;
}

}  // namespace gradwire
