#include "collective/call_numbers.h"

namespace gradwire::collective {

uint64_t CallNumbers::Translate(int rank, const wire::PeerMessage& message) {
  if (message.failure().ends_wait()) return message.sequence();
  Peer& peer = peers_[rank];
  if (message.has_announce()) {
    peer.latest = message.sequence();
    ++peer.announced;
  }
  if (const uint64_t number = OfLatest(rank, message.sequence())) return number;
  // The calls that the peer has announced can still be completed.
  return message.has_failure() ? first_ + peer.announced : 0;
}

uint64_t CallNumbers::OfLatest(int rank, uint64_t sequence) const {
  const auto peer = peers_.find(rank);
  if (peer == peers_.end() || peer->second.latest != sequence) return 0;
  return first_ + peer->second.announced - 1;
}

}  // namespace gradwire::collective
