#include "common/transport/frame.h"

#include "common/base/flags.h"

namespace gradwire {
namespace {

enum WireType { kVarint = 0, kFixed64 = 1, kLengthDelimited = 2, kFixed32 = 5 };
constexpr uint64_t kPayloadTag = 15 << 3 | kLengthDelimited;

absl::Status NotProtobuf() { return Invalid("malformed message: it is not valid protobuf"); }

// Also appends the bytes that it reads to `header`.
absl::StatusOr<uint64_t> ReadVarint(PayloadReader& reader, std::string& header) {
  uint64_t value = 0;
  for (int shift = 0; shift < 64 && reader.remaining() > 0; shift += 7) {
    uint8_t byte = 0;
    reader.CopyTo(&byte, 1);
    header += static_cast<char>(byte);
    value |= uint64_t{byte & 0x7fu} << shift;
    if (byte < 0x80) return value;
  }
  return NotProtobuf();
}

// Reads a field up to its contents, and returns their size.
absl::StatusOr<uint64_t> ReadPrefix(uint64_t tag, PayloadReader& reader, std::string& header) {
  switch (tag & 7) {
    case kVarint:
      GW_RETURN_IF_ERROR(ReadVarint(reader, header).status());
      return 0;
    case kFixed64:
      return 8;
    case kLengthDelimited:
      return ReadVarint(reader, header);
    case kFixed32:
      return 4;
    default:
      return NotProtobuf();
  }
}

}  // namespace

absl::StatusOr<Route> ParseRoute(const std::string& transport) {
  GW_RETURN_IF_ERROR(CheckChoice("transport", transport, {"auto", "tcp"}));
  return transport == "tcp" ? Route::kTcp : Route::kAuto;
}

Payload EncodeFrame(const Frame& frame) {
  std::string head = frame.header;
  if (size_t size = frame.payload.size()) {
    head += static_cast<char>(kPayloadTag);
    for (; size >= 0x80; size >>= 7) head += static_cast<char>(size | 0x80);
    head += static_cast<char>(size);
  }
  Payload message;
  message.AppendCopy(head);
  for (const Payload::Chunk& chunk : frame.payload.chunks()) message.Append(chunk);
  return message;
}

absl::StatusOr<Frame> DecodeFrame(const Payload& message) {
  Frame frame;
  std::string& header = frame.header;
  for (PayloadReader reader(message); reader.remaining() > 0;) {
    const size_t field_start = header.size();
    GW_ASSIGN_OR_RETURN(const uint64_t tag, ReadVarint(reader, header));
    GW_ASSIGN_OR_RETURN(const uint64_t size, ReadPrefix(tag, reader, header));
    if (size > reader.remaining()) return NotProtobuf();
    if (tag == kPayloadTag) {
      header.resize(field_start);
      frame.payload = reader.Take(size);
      continue;
    }
    if (header.size() + size > kMaxHeaderBytes) {
      return Exhausted("a message holds at most ", kMaxHeaderBytes, " bytes beside its payload");
    }
    header.resize(header.size() + size);
    reader.CopyTo(header.data() + header.size() - size, size);
  }
  return frame;
}

}  // namespace gradwire
