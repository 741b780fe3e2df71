#include "common/transport/dialer.h"

#include <poll.h>
#include <sys/socket.h>

#include <cerrno>
#include <cmath>
#include <future>

#include "common/base/clock.h"
#include "common/base/version.h"
#include "common/transport/release.h"
#include "common/transport/resources.h"
#include "common/transport/sockets.h"

namespace gradwire {
namespace {

constexpr std::chrono::milliseconds kCancelInterval(25);
// An address that stays silent this long is given up for the next. The last one is given longer.
constexpr double kConnectSeconds = 3, kLastConnectSeconds = 20;

absl::Status Failed(absl::string_view action, int error) {
  return absl::UnavailableError(absl::StrCat(action, ": ", DescribeError(error)));
}

class Dialer {
 public:
  explicit Dialer(const std::atomic<bool>& cancelled) : cancelled_(cancelled) {}

  absl::StatusOr<Dialed> Run(const Endpoint& endpoint, const Access& access,
                             const std::string& direct_method) {
    GW_ASSIGN_OR_RETURN(const std::vector<SocketAddress> addresses, LookUp(endpoint));
    absl::Status status;
    for (const SocketAddress& address : addresses) {
      status =
          Connect(address, &address == &addresses.back() ? kLastConnectSeconds : kConnectSeconds);
      if (status.ok()) break;
    }
    GW_RETURN_IF_ERROR(status);
    const Endpoint server = RemoteEnd(socket_.get());
    GW_ASSIGN_OR_RETURN(Terms terms,
                        GreetServer(access, direct_method, socket_.get(),
                                    [this](const std::string& message) { return Ask(message); }));
    return Dialed{std::move(socket_), server, std::move(terms)};
  }

 private:
  // Nothing can interrupt getaddrinfo, so a name is resolved on a thread that may be left behind.
  absl::StatusOr<std::vector<SocketAddress>> LookUp(const Endpoint& endpoint) const {
    if (IsNumeric(endpoint.host)) return Resolve(endpoint);
    const auto task = std::make_shared<std::packaged_task<decltype(Resolve(endpoint))()>>(
        [endpoint] { return Resolve(endpoint); });
    auto result = task->get_future();
    GW_ASSIGN_OR_RETURN(std::thread thread, StartThread([task] { (*task)(); }));
    while (result.wait_for(kCancelInterval) != std::future_status::ready) {
      if (!cancelled_) continue;
      thread.detach();
      return absl::CancelledError();
    }
    thread.join();
    auto addresses = result.get();
    if (addresses.ok()) return addresses;
    return absl::UnavailableError(absl::StrCat(
        "the name ", endpoint.host, " does not resolve: ", addresses.status().message()));
  }

  // Returns 0 once the socket is ready, or else an errno.
  int Await(int16_t events, double seconds) const {
    const double deadline = MonotonicSeconds() + seconds;
    for (pollfd entry{socket_.get(), events}; poll(&entry, 1, kCancelInterval.count()) <= 0;) {
      if (cancelled_) return ECANCELED;
      if (MonotonicSeconds() > deadline) return ETIMEDOUT;
    }
    return 0;
  }

  absl::Status Connect(const SocketAddress& address, double seconds) {
    socket_ = NewTcpSocket(address);
    int error =
        socket_.valid() && connect(socket_.get(), address.get(), address.size) == 0 ? 0 : errno;
    if (error == EINPROGRESS && (error = Await(POLLOUT, seconds)) == 0) {
      socklen_t size = sizeof error;
      getsockopt(socket_.get(), SOL_SOCKET, SO_ERROR, &error, &size);
    }
    // A socket that is given the very port that it calls connects to itself.
    if (error == 0 && LocalEnd(socket_.get()).ToString() == RemoteEnd(socket_.get()).ToString())
      error = ECONNREFUSED;
    return error == 0 ? absl::OkStatus() : Failed("failed to connect", error);
  }

  // The caller of Dial decides how long a server may take.
  absl::StatusOr<std::string> Ask(const std::string& message) const {
    constexpr char kAction[] = "the handshake failed";
    if (!SendShort(socket_.get(), message)) return Failed(kAction, errno);
    std::string reply;
    while (reply.size() < message.size()) {
      if (const int error = Await(POLLIN, INFINITY)) return Failed(kAction, error);
      const bool connected = ReceiveUpTo(socket_.get(), message.size(), reply);
      GW_RETURN_IF_ERROR(CheckNotFirstReleaseServer(reply));
      if (!connected) {
        return absl::UnavailableError(absl::StrCat(
            kAction, ": it hung up; it may be stopping, or not be Gradwire ", kVersion));
      }
    }
    return reply;
  }

  const std::atomic<bool>& cancelled_;
  Descriptor socket_;
};

}  // namespace

absl::StatusOr<Dialed> Dial(const std::string& address, const Access& access,
                            const std::string& direct_method, const std::atomic<bool>& cancelled) {
  GW_ASSIGN_OR_RETURN(const Endpoint endpoint, ParseEndpoint(address));
  return Dialer(cancelled).Run(endpoint, access, direct_method);
}

}  // namespace gradwire
