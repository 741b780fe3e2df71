#include "common/transport/memory_pipe.h"

#include <sys/epoll.h>

#include <cstring>

#include "common/transport/unix_sockets.h"

namespace gradwire {
namespace {

constexpr char kWakeUp[] = "w", kFile[] = "f";
// Each side publishes its count after this many bytes, so that the two can copy at the same time.
constexpr size_t kStrideBytes = 128 << 10;

}  // namespace

MemoryPipe::MemoryPipe(Descriptor socket, std::shared_ptr<MemoryFile> memory, bool is_server)
    : Pipe(std::move(socket)),
      memory_(std::move(memory)),
      writer_(layout().rings[is_server]),
      reader_(layout().rings[!is_server]),
      buffers_({memory_, &layout().buffers}),
      loans_(layout().ledgers[is_server], layout().ledgers[!is_server],
             [this](const Descriptor& file) { return SendPacket(this->socket(), kFile, &file); }) {}

absl::StatusOr<size_t> MemoryPipe::Read(absl::Span<const iovec> pieces, bool bypass_cache) {
  if (has_messages_) ReceiveMessages();
  size_t moved = 0, published = 0;
  bool wakes_peer = false;
  for (const iovec& piece : pieces) {
    size_t filled = 0;
    while (filled < piece.iov_len) {
      GW_ASSIGN_OR_RETURN(const absl::string_view run,
                          reader_.Read(std::min(kStrideBytes, piece.iov_len - filled)));
      if (run.empty()) break;
      CopyBytes(static_cast<char*>(piece.iov_base) + filled, run, bypass_cache);
      filled += run.size();
      moved += run.size();
      if (moved - published < kStrideBytes) continue;
      published = moved;
      wakes_peer |= reader_.Publish();
    }
    if (filled < piece.iov_len) break;
  }
  if (moved > published) wakes_peer |= reader_.Publish();
  if (wakes_peer) WakePeer();
  if (moved == 0 && hung_up_) return ConnectionClosed();
  return moved;
}

absl::StatusOr<size_t> MemoryPipe::Write(absl::Span<const iovec> pieces) {
  if (hung_up_) return ConnectionClosed();
  size_t moved = 0, published = 0;
  bool wakes_peer = false;
  for (const iovec& piece : pieces) {
    absl::string_view rest(static_cast<const char*>(piece.iov_base), piece.iov_len);
    while (!rest.empty()) {
      GW_ASSIGN_OR_RETURN(const size_t count, writer_.Write(rest.substr(0, kStrideBytes)));
      if (count == 0) break;
      rest.remove_prefix(count);
      moved += count;
      if (moved - published < kStrideBytes) continue;
      published = moved;
      wakes_peer |= writer_.Publish();
    }
    if (!rest.empty()) break;
  }
  if (moved > published) wakes_peer |= writer_.Publish();
  if (wakes_peer) WakePeer();
  return moved;
}

uint32_t MemoryPipe::watched_events() const { return EPOLLIN; }

void MemoryPipe::OnEvents(uint32_t) { ReceiveMessages(); }

void MemoryPipe::PrepareToSleep(Wants wants) {
  if (wants.bytes) reader_.PrepareToSleep();
  if (wants.room) writer_.PrepareToSleep();
}

// A peer that floods the socket must not keep the process from its other work.
void MemoryPipe::ReceiveMessages() {
  for (int i = 0; i < 64; ++i) {
    const std::optional<Packet> packet = ReceivePacket(socket());
    hung_up_ |= packet && packet->text.empty();
    has_messages_ = packet && !hung_up_;
    if (!has_messages_) return;
    if (packet->text == kFile) loans_.MapFile(packet->file);
  }
}

// If the socket is full, the peer has a wake-up waiting already.
void MemoryPipe::WakePeer() const { SendPacket(socket(), kWakeUp); }

}  // namespace gradwire
