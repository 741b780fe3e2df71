#pragma once

#include <cstdint>
#include <map>
#include <optional>

#include "proto/internal/collective.pb.h"

namespace gradwire::collective {

// Matches the peers' numbers for the calls on one channel to this rank's own. Each rank numbers its
// calls itself, so that it can forget a channel whenever nothing is under way on it. A stream keeps
// its order, so a peer's n-th announcement since then is of this rank's n-th call.
class CallNumbers {
 public:
  // `first` is this rank's number for its next call, and is at least 1.
  explicit CallNumbers(uint64_t first) : first_(first) {}

  // Returns this rank's number for the call that the message is about, or 0 if that call is long
  // over. It must be given each message of the channel, in order.
  uint64_t Translate(int rank, const wire::PeerMessage& message);

  // Returns this rank's number for the call that the peer has announced last, if its own number for
  // that is `sequence`, and otherwise 0.
  uint64_t OfLatest(int rank, uint64_t sequence) const;

 private:
  struct Peer {
    // The peer's own number for the call that it announced last.
    std::optional<uint64_t> latest;
    uint64_t announced = 0;
  };

  uint64_t first_;
  std::map<int, Peer> peers_;
};

}  // namespace gradwire::collective
