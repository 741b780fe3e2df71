// How the two ends of a stream come to share memory. The client sends an offer, the server connects
// to the socket that the offer names and passes a file, and the client collects that file. All of
// this is internal to the Transport.

#pragma once

#include <memory>
#include <optional>
#include <string>

#include "common/transport/memory_pipe.h"

namespace gradwire {

// An offer consists of a socket that only the client's own host can reach, and a secret.
class MemoryOffer {
 public:
  // Returns nothing if the system refuses the socket.
  static std::optional<MemoryOffer> Make();

  const std::string& text() const { return text_; }
  // Returns the client's end of the pipe, or null if the server has granted none.
  std::unique_ptr<MemoryPipe> Collect() const;

 private:
  std::string text_;
  Descriptor listener_;
};

// Answers an offer's text, and returns the server's end of the pipe. Returns null if the client
// is on another host, in another network namespace or of another user, or if the system refuses.
std::unique_ptr<MemoryPipe> GrantMemory(absl::string_view offer);

}  // namespace gradwire
