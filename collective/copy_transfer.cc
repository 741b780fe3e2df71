// The calls that only move bytes. Each part goes straight to the member that needs it, and lands in
// its place. A broadcast gives each member one segment, which that member passes on as it arrives,
// so that the root sends every byte once.

#include <cstring>

#include "collective/transfer.h"

namespace gradwire::collective {
namespace {

class CopyTransfer : public Transfer {
 public:
  explicit CopyTransfer(const TransferSetup& setup) : send_(setup.send), peers_(setup.size()) {
    if (setup.agreement.kind == Announce::BROADCAST) {
      RouteBroadcast(setup);
    } else {
      RouteDirectly(setup);
    }
    Peer& self = peers_[setup.me];
    if (!self.out.empty() && self.in != self.out.data())
      std::memmove(self.in, self.out.data(), self.out.size());
    self = {};
    for (int i = 0; i < setup.size(); ++i) {
      if (peers_[i].in_size > 0) send_(i, Body::kCredit, {});
    }
  }

  Scattered Place(int member, Body body, size_t bytes) const override {
    const Peer& peer = peers_[member];
    if (body != Body::kChunk || bytes > peer.in_size - peer.received) return {};
    return {peer.in + peer.received, bytes};
  }

  absl::Status Receive(int member, Body body, const Payload& payload) override {
    Peer& peer = peers_[member];
    if (body == Body::kCredit) {
      peer.ready = true;
      Pump(member);
      return absl::OkStatus();
    }
    if (body != Body::kChunk || payload.size() > peer.in_size - peer.received) {
      return Invalid("it sent data that was not expected");
    }
    PayloadReader(payload).CopyTo(peer.in + peer.received, payload.size());
    peer.received += payload.size();
    for (size_t i = 0; member == relayed_ && i < peers_.size(); ++i) Pump(i);
    return absl::OkStatus();
  }

  bool Awaits(int member) const override {
    const Peer& peer = peers_[member];
    return peer.received < peer.in_size || (!peer.out.empty() && !peer.ready);
  }

 private:
  struct Peer {
    absl::string_view out;
    size_t sent = 0;
    bool ready = false;
    char* in = nullptr;
    size_t in_size = 0;
    size_t received = 0;
  };

  void RouteDirectly(const TransferSetup& setup) {
    char* next = setup.output.data();
    for (int i = 0; i < setup.size(); ++i) {
      const ByteRange out = setup.Part(setup.me, i);
      peers_[i] = {.out = {setup.input.data() + out.offset, out.size},
                   .in = next,
                   .in_size = setup.Part(i, setup.me).size};
      next += peers_[i].in_size;
    }
  }

  void RouteBroadcast(const TransferSetup& setup) {
    const int root = setup.agreement.root, me = setup.me;
    const size_t bytes = setup.Part(root, root).size;
    const auto segment = [&](int member) {
      return SegmentOf(bytes, member - (member > root), setup.size() - 1);
    };
    if (me != root) relayed_ = root;
    for (int i = 0; i < setup.size(); ++i) {
      Peer& peer = peers_[i];
      if (i == me) {
        if (me == root) peer = {.out = {setup.input.data(), bytes}, .in = setup.output.data()};
      } else if (me == root) {
        peer.out = {setup.input.data() + segment(i).offset, segment(i).size};
      } else {
        const ByteRange in = segment(i == root ? me : i);
        peer = {.in = setup.output.data() + in.offset, .in_size = in.size};
        if (i != root) peer.out = {setup.output.data() + segment(me).offset, segment(me).size};
      }
    }
  }

  void Pump(int member) {
    Peer& peer = peers_[member];
    const absl::string_view available =
        relayed_ < 0 ? peer.out : peer.out.substr(0, peers_[relayed_].received);
    while (peer.ready && peer.sent < available.size()) {
      const absl::string_view chunk = available.substr(peer.sent, kChunkBytes);
      Payload payload;
      payload.Append({chunk});
      send_(member, Body::kChunk, payload);
      peer.sent += chunk.size();
    }
  }

  const decltype(TransferSetup::send) send_;
  std::vector<Peer> peers_;
  // The member whose data this one passes on, or -1.
  int relayed_ = -1;
};

}  // namespace

std::unique_ptr<Transfer> StartCopy(const TransferSetup& setup) {
  return std::make_unique<CopyTransfer>(setup);
}

}  // namespace gradwire::collective
