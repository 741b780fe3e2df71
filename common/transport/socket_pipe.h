#pragma once

#include "common/transport/pipe.h"

namespace gradwire {

// A pipe whose bytes go through its socket, which is a TCP connection that does not block. It is
// internal to the Transport.
class SocketPipe final : public Pipe {
 public:
  using Pipe::Pipe;

  bool readable() const override { return readable_ || ending_; }
  bool writable() const override { return writable_; }
  absl::StatusOr<size_t> Read(absl::Span<const iovec> pieces, bool bypass_cache) override;
  absl::StatusOr<size_t> Write(absl::Span<const iovec> pieces) override;

  uint32_t watched_events() const override;
  void OnEvents(uint32_t events) override;

 private:
  // A call that moves less than it could clears one of these, and epoll's next event sets it.
  bool readable_ = true;
  bool writable_ = true;
  // The peer will write no more.
  bool ending_ = false;
};

}  // namespace gradwire
