// The reductions. Each member owns one segment. It gets that segment from all the others chunk by
// chunk, combines each chunk in rank order, and sends it to whoever needs it. A member sends no
// more than a ring would have it send, and an element's bits depend on neither the size nor the
// timing.

#include <algorithm>
#include <deque>

#include "collective/combine.h"
#include "collective/transfer.h"

namespace gradwire::collective {
namespace {

// The most that a member holds of the others' chunks, unless it has very many peers.
constexpr size_t kBufferBytes = 16 << 20;

size_t ChunksIn(size_t bytes) { return (bytes + kChunkBytes - 1) / kChunkBytes; }

class ReduceTransfer : public Transfer {
 public:
  explicit ReduceTransfer(const TransferSetup& setup)
      : send_(setup.send),
        type_(setup.agreement.type),
        op_(setup.agreement.op),
        me_(setup.me),
        window_(std::clamp<size_t>(kBufferBytes / kChunkBytes / setup.size(), 4, 8)),
        peers_(setup.size()) {
    const bool scatter = setup.agreement.kind == Announce::REDUCE_SCATTER;
    const auto wants_all = [&](int member) { return !scatter && setup.Part(me_, member).size > 0; };
    const size_t bytes = setup.Part(me_, std::max(setup.agreement.root, 0)).size;
    for (int i = 0; i < setup.size(); ++i) {
      const ByteRange segment = scatter ? setup.Part(me_, i) : SegmentOf(bytes, i, setup.size());
      Peer& peer = peers_[i];
      peer.segment = setup.input.Slice(segment.offset, segment.size);
      peer.wants_mine = wants_all(i);
      if (wants_all(me_)) peer.result = setup.output.Slice(segment.offset, segment.size);
    }
    if (scatter) peers_[me_].result = setup.output;
    for (int i = 0; i < setup.size(); ++i) Pump(i);
    CombineWhatIsComplete();
  }

  // The owner has this chunk of the input by the time it answers, so that is safe to overwrite.
  Scattered Place(int member, Body body, size_t bytes) const override {
    const Peer& peer = peers_[member];
    if (body != Body::kReduced || peer.answered >= peer.sent) return {};
    return peer.result.Slice(peer.answered * kChunkBytes, bytes);
  }

  absl::Status Receive(int member, Body body, const Payload& payload) override {
    Peer& peer = peers_[member];
    if (body == Body::kChunk) {
      const size_t index = combined_ + peer.waiting.size();
      if (peer.waiting.size() >= window_ || payload.size() == 0 ||
          payload.size() != ChunkOf(me_, index).size()) {
        return Invalid("it sent a chunk that was not expected");
      }
      peer.waiting.push_back(payload);
      CombineWhatIsComplete();
      return absl::OkStatus();
    }
    const bool has_result = peer.result.size() > 0;
    if (peer.answered >= peer.sent || has_result != (body == Body::kReduced) ||
        (has_result && payload.size() != ChunkOf(member, peer.answered).size())) {
      return Invalid("it sent an answer that was not expected");
    }
    if (has_result) peer.result.Write(peer.answered * kChunkBytes, payload);
    ++peer.answered;
    Pump(member);
    return absl::OkStatus();
  }

  bool Awaits(int member) const override {
    const Peer& peer = peers_[member];
    return member != me_ &&
           (peer.answered < ChunksIn(peer.segment.size()) ||
            combined_ + peer.waiting.size() < ChunksIn(peers_[me_].segment.size()));
  }

 private:
  struct Peer {
    // The part of this member's input that the peer owns, and where its result goes, if anywhere.
    Scattered segment;
    Scattered result;
    // In chunks.
    size_t sent = 0;
    size_t answered = 0;

    bool wants_mine = false;
    std::deque<Payload> waiting;
  };

  // Empty past the end.
  Scattered ChunkOf(int owner, size_t index) const {
    return peers_[owner].segment.Slice(index * kChunkBytes, kChunkBytes);
  }

  void Pump(int member) {
    Peer& peer = peers_[member];
    const size_t limit = std::min(peer.answered + window_, ChunksIn(peer.segment.size()));
    while (member != me_ && peer.sent < limit)
      send_(member, Body::kChunk, ChunkOf(member, peer.sent++).Lend());
  }

  void CombineWhatIsComplete() {
    const auto has_chunk = [&](const Peer& peer) {
      return &peer == &peers_[me_] || !peer.waiting.empty();
    };
    while (combined_ < ChunksIn(peers_[me_].segment.size()) &&
           std::all_of(peers_.begin(), peers_.end(), has_chunk)) {
      CombineNext();
    }
  }

  void CombineNext() {
    const Scattered own = ChunkOf(me_, combined_);
    std::vector<Payload> parts(peers_.size());
    parts[me_] = own.Lend();
    for (size_t i = 0; i < peers_.size(); ++i) {
      if (peers_[i].waiting.empty()) continue;
      parts[i] = std::move(peers_[i].waiting.front());
      peers_[i].waiting.pop_front();
    }
    // The root answers for each of these before the window moves, so few exist at a time.
    std::shared_ptr<char[]> temporary;
    Scattered result = peers_[me_].result.Slice(combined_ * kChunkBytes, kChunkBytes);
    if (result.size() == 0) {
      temporary.reset(new char[own.size()]);
      result.Append(temporary.get(), own.size());
    }
    Combine(type_, op_, parts, result);
    ++combined_;
    for (int i = 0; i < static_cast<int>(peers_.size()); ++i) {
      if (i == me_) continue;
      if (peers_[i].wants_mine) {
        send_(i, Body::kReduced, result.Lend(temporary));
      } else {
        send_(i, Body::kCredit, {});
      }
    }
  }

  const decltype(TransferSetup::send) send_;
  const DType type_;
  const ReduceOp op_;
  const int me_;
  // How many chunks may be on their way to one owner.
  const size_t window_;
  std::vector<Peer> peers_;
  // Chunks of this member's own segment.
  size_t combined_ = 0;
};

}  // namespace

std::unique_ptr<Transfer> StartReduction(const TransferSetup& setup) {
  return std::make_unique<ReduceTransfer>(setup);
}

}  // namespace gradwire::collective
