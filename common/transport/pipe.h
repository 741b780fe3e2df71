#pragma once

#include <sys/uio.h>

#include "absl/types/span.h"
#include "common/base/file.h"

namespace gradwire {

class Loans;
class SharedBuffers;

// A pipe carries bytes between two processes, in order and in both directions, and never blocks.
// It has a socket, which tells of the peer's death. It is internal to the Transport.
class Pipe {
 public:
  // Read and Write take at most this many pieces.
  static constexpr size_t kMaxPieces = 64;

  // What a process waits for.
  struct Wants {
    bool bytes = false;
    bool room = false;
  };

  // A child that this process forks does not inherit the socket, since it would hide a death.
  explicit Pipe(Descriptor socket);
  Pipe(const Pipe&) = delete;
  virtual ~Pipe();

  // These say whether Read and Write may get anywhere, or fail. They make no system call.
  virtual bool readable() const = 0;
  virtual bool writable() const = 0;
  // These return how many bytes they have moved, which may be none. Read fails once the peer has
  // hung up and all that it wrote has been read. `bypass_cache` is Destination's.
  virtual absl::StatusOr<size_t> Read(absl::Span<const iovec> pieces, bool bypass_cache) = 0;
  virtual absl::StatusOr<size_t> Write(absl::Span<const iovec> pieces) = 0;

  int socket() const { return socket_.get(); }
  // Returns the events of the socket for epoll to watch, by their edges.
  virtual uint32_t watched_events() const = 0;
  virtual void OnEvents(uint32_t events) = 0;
  // Sees to it that the socket has an event once the process can have what it wants.
  virtual void PrepareToSleep(Wants) {}

  // These return null unless the two processes share memory.
  virtual Loans* loans() { return nullptr; }
  virtual SharedBuffers* buffers() { return nullptr; }

 private:
  Descriptor socket_;
};

// Copies bytes that have arrived. `bypass_cache` is Destination's.
void CopyBytes(char* to, absl::string_view from, bool bypass_cache);

// Returns the error that says that the peer has hung up.
absl::Status ConnectionClosed();
// Returns the error for a record whose payload would lie outside the shared memory.
absl::Status MemoryNotShared();

}  // namespace gradwire
