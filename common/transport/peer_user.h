// Asks the kernel which user owns the other end of a TCP connection.

#pragma once

#include "common/transport/endpoint.h"

namespace gradwire {

enum class PeerUser {
  kSame,
  // The other end belongs to another user of this machine.
  kOther,
  // The other end is on another machine, or in another network namespace.
  kRemote
};

// `own` and `peer` are the connection's ends, in numbers. A socket has an owner only while a
// process holds it, so the peer must have accepted it and not yet closed it. Otherwise the result
// is kRemote, or on loopback an UNAVAILABLE error. A lack of descriptors is always UNAVAILABLE.
absl::StatusOr<PeerUser> FindPeerUser(const Endpoint& own, const Endpoint& peer);

}  // namespace gradwire
