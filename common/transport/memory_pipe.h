#pragma once

#include "common/transport/loans.h"
#include "common/transport/pipe.h"
#include "common/transport/ring.h"
#include "common/transport/shared_buffers.h"

namespace gradwire {

// A pipe between two processes on one host, whose bytes go through a Ring in each direction. Its
// Unix socket carries only wake-ups for a process that sleeps, and the files of the Loans. It is
// internal to the Transport.
class MemoryPipe final : public Pipe {
 public:
  // The contents of the file that the two processes share.
  struct Layout {
    // The client writes and lends through the first of each, and the server through the second.
    Loans::Ledger ledgers[2];
    Ring rings[2];
    SharedBuffers::Memory buffers;
  };

  // `memory` has the size of a Layout.
  MemoryPipe(Descriptor socket, std::shared_ptr<MemoryFile> memory, bool is_server);

  bool readable() const override { return has_messages_ || hung_up_ || reader_.has_bytes(); }
  bool writable() const override { return hung_up_ || writer_.has_room(); }
  absl::StatusOr<size_t> Read(absl::Span<const iovec> pieces, bool bypass_cache) override;
  absl::StatusOr<size_t> Write(absl::Span<const iovec> pieces) override;

  uint32_t watched_events() const override;
  void OnEvents(uint32_t events) override;
  void PrepareToSleep(Wants wants) override;

  Loans* loans() override { return &loans_; }
  SharedBuffers* buffers() override { return &buffers_; }

 private:
  Layout& layout() const { return *reinterpret_cast<Layout*>(memory_->bytes().data()); }
  void ReceiveMessages();
  void WakePeer() const;

  const std::shared_ptr<MemoryFile> memory_;
  RingWriter writer_;
  RingReader reader_;
  SharedBuffers buffers_;
  Loans loans_;
  // The socket may have messages that have not been received.
  bool has_messages_ = false;
  bool hung_up_ = false;
};

}  // namespace gradwire
