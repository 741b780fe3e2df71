// How a DirectChannel lays its frames out as bytes. Each record is a RecordPrefix, a header and a
// body, in the byte order of the machine. This is internal to the Transport.

#pragma once

#include <cstddef>
#include <cstdint>

namespace gradwire {

// A smaller payload always goes in the record's body, and never has a Destination.
inline constexpr size_t kLargePayloadBytes = 32 << 10;
// A payload in more chunks is not lent.
inline constexpr size_t kMaxLoans = 1 << 14;

struct RecordPrefix {
  enum Kind : uint8_t {
    // The body is the frame's payload.
    kCopied,
    // The body is an array of Loans. The receiver must copy the payload, and then return it.
    kLent,
    // The same, but the sender's own protocol keeps the bytes as they are for as long as the
    // receiver has a use for them. So the receiver may read them in place.
    kLentToKeep,
    // The payload lies in one of the SharedBuffers. It has `body_bytes`, and no body follows.
    kBuffered,
    // The channel ends here. The header is the status's message, and there is no body.
    kEnd,
  };

  bool is_lent() const { return kind == kLent || kind == kLentToKeep; }
  bool may_stay_in_place() const { return kind == kLentToKeep || kind == kBuffered; }

  Kind kind;
  // This is Frame::followed, or in kEnd the status's code.
  uint8_t detail;
  // In kBuffered, this is the buffer's number.
  uint16_t buffer;
  uint32_t header_bytes;
  uint64_t body_bytes;
};

}  // namespace gradwire
