#include "common/transport/pipe.h"

#include <fcntl.h>
#include <pthread.h>
#include <unistd.h>

#include <mutex>
#include <set>

#include "common/tensor/streaming_copy.h"

namespace gradwire {
namespace {

// The sockets of all of this process's pipes.
class OpenSockets {
 public:
  static OpenSockets& Get() {
    static auto* const sockets = new OpenSockets;
    return *sockets;
  }

  void Add(int socket) {
    const std::lock_guard lock(mutex_);
    sockets_.insert(socket);
  }

  void Close(Descriptor& socket) {
    const std::lock_guard lock(mutex_);
    sockets_.erase(socket.get());
    socket = {};
  }

 private:
  OpenSockets() {
    pthread_atfork([] { Get().mutex_.lock(); }, [] { Get().mutex_.unlock(); },
                   [] { Get().DropInChild(); });
  }

  // The numbers stay taken, so that the child's own files do not get them.
  void DropInChild() {
    const Descriptor nothing(open("/dev/null", O_RDONLY | O_CLOEXEC));
    for (const int socket : sockets_) dup3(nothing.get(), socket, O_CLOEXEC);
    mutex_.unlock();
  }

  std::mutex mutex_;
  std::set<int> sockets_;
};

}  // namespace

Pipe::Pipe(Descriptor socket) : socket_(std::move(socket)) {
  OpenSockets::Get().Add(socket_.get());
}

Pipe::~Pipe() { OpenSockets::Get().Close(socket_); }

void CopyBytes(char* to, absl::string_view from, bool bypass_cache) {
  bypass_cache ? StreamingCopy(to, from.data(), from.size()) : void(from.copy(to, from.size()));
}

absl::Status ConnectionClosed() { return absl::UnavailableError("the connection was closed"); }

absl::Status MemoryNotShared() {
  return Invalid("malformed message: it names memory that was not shared");
}

}  // namespace gradwire
