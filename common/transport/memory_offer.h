// How the two ends of a call come to share memory. The client sends an offer with the call, the
// server passes a file to the socket that the offer names, and the client collects that file. All
// of this is internal to the Transport.

#pragma once

#include <memory>
#include <optional>
#include <string>

#include "common/transport/shared_memory.h"

namespace gradwire {

// The metadata under which a call has a MemoryOffer's text.
inline constexpr char kMemoryOfferKey[] = "gradwire-memory";

// An offer consists of a socket that only the client's own host can reach, and a secret.
class MemoryOffer {
 public:
  // Returns nothing if the system refuses the socket.
  static std::optional<MemoryOffer> Make();

  const std::string& text() const { return text_; }
  // Returns the client's end of the memory, or null if the server has granted none. It is to be
  // called once the server has sent something, by when it has made up its mind.
  std::unique_ptr<SharedMemory> Collect() const;

 private:
  std::string text_;
  Descriptor listener_;
};

// Answers an offer's text, and returns the server's end of the memory. Returns null if the client
// is on another host, in another network namespace or of another user, or if the system refuses.
std::unique_ptr<SharedMemory> GrantMemory(absl::string_view offer);

}  // namespace gradwire
