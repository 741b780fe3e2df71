#include "collective/call_numbers.h"

namespace gradwire::collective {

uint64_t CallNumbers::Translate(int rank, const wire::PeerMessage& message) {
  if (message.failure().ends_wait()) return message.sequence();
  Peer& peer = peers_[rank];
  if (message.has_announce()) {
    peer.latest = message.sequence();
    ++peer.announced;
  }
  if (peer.latest == message.sequence()) return first_ + peer.announced - 1;
  // The calls that the peer has announced can still be completed.
  return message.has_failure() ? first_ + peer.announced : 0;
}

}  // namespace gradwire::collective
