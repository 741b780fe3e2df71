#include "common/transport/listener.h"

#include <poll.h>
#include <sys/eventfd.h>
#include <sys/socket.h>

#include <algorithm>
#include <cerrno>

#include "common/base/clock.h"
#include "common/base/report.h"
#include "common/transport/resources.h"
#include "common/transport/sockets.h"

namespace gradwire {
namespace {

constexpr char kTlsStart = 0x16;
// A connection may take this long over its handshake, or less while others wait for its place.
constexpr double kHandshakeSeconds = 20, kCrowdedHandshakeSeconds = 2;
constexpr double kPauseSeconds = 0.1, kLogIntervalSeconds = 60;

// Strangers must leave the job descriptors for its own files and connections.
size_t MaxArrivals() { return std::min<uint64_t>(DescriptorLimit() / 2, 4096); }

}  // namespace

Listener::Listener(std::vector<Descriptor> sockets, const Access& access, std::string direct_method,
                   Gate& gate, HandOver hand_over)
    : sockets_(std::move(sockets)),
      access_(access),
      direct_method_(std::move(direct_method)),
      gate_(gate),
      hand_over_(std::move(hand_over)) {}

Listener::~Listener() {
  if (!thread_.joinable()) return;
  eventfd_write(stop_.get(), 1);
  thread_.join();
}

absl::Status Listener::Start() {
  stop_ = Descriptor(eventfd(0, EFD_CLOEXEC));
  if (!stop_.valid()) return Exhausted("cannot accept connections: ", DescribeError(errno));
  GW_ASSIGN_OR_RETURN(thread_, StartThread([this] { Serve(); }));
  return absl::OkStatus();
}

void Listener::Serve() {
  while (true) {
    const bool paused = MonotonicSeconds() < paused_until_;
    std::vector<pollfd> watched = {{stop_.get(), POLLIN}};
    for (const Arrival& arrival : arrivals_) watched.push_back({arrival.socket.get(), POLLIN});
    for (const Descriptor& socket : sockets_)
      watched.push_back({paused ? -1 : socket.get(), POLLIN});
    const bool timed = paused || !arrivals_.empty();
    if (poll(watched.data(), watched.size(), timed ? kPauseSeconds * 1e3 : -1) < 0) continue;
    if (watched[0].revents != 0) return;

    const pollfd* next = &watched[1];
    const double oldest =
        MonotonicSeconds() - (paused ? kCrowdedHandshakeSeconds : kHandshakeSeconds);
    for (auto arrival = arrivals_.begin(); arrival != arrivals_.end(); ++next) {
      const bool stays = next->revents != 0 ? Read(*arrival) : arrival->since > oldest;
      arrival = stays ? std::next(arrival) : arrivals_.erase(arrival);
    }
    for (const Descriptor& socket : sockets_) {
      if ((next++)->revents != 0) Accept(socket);
    }
  }
}

void Listener::Accept(const Descriptor& listening) {
  if (arrivals_.size() >= MaxArrivals()) {
    return Pause(absl::StrCat(arrivals_.size(),
                              " that have not finished their handshake hold as "
                              "many descriptors as can be spared of ",
                              DescriptorLimit(), " (see ulimit -n)"));
  }
  // The handshake needs a second descriptor for a moment, to find out who the peer is.
  const Descriptor spare(eventfd(0, EFD_CLOEXEC));
  Descriptor socket(accept4(listening.get(), nullptr, nullptr, SOCK_NONBLOCK | SOCK_CLOEXEC));
  if (!socket.valid()) {
    if (errno != EAGAIN && errno != EINTR && errno != ECONNABORTED) Pause(DescribeError(errno));
    return;
  }
  arrivals_.push_back({std::move(socket), MonotonicSeconds()});
  if (std::exchange(pause_logged_, false))
    Log("accepting connections again on " + LocalEnd(listening.get()).ToString());
}

void Listener::Pause(const std::string& reason) {
  const double now = MonotonicSeconds();
  paused_until_ = now + kPauseSeconds;
  if (now < next_log_) return;
  next_log_ = now + kLogIntervalSeconds;
  pause_logged_ = true;
  Log(absl::StrCat("new connections to ", LocalEnd(sockets_[0].get()).ToString(),
                   " have to wait: ", reason));
}

bool Listener::Read(Arrival& arrival) {
  if (arrival.handshake) return ContinueHandshake(arrival);
  char first = 0;
  const ssize_t count = recv(arrival.socket.get(), &first, 1, MSG_PEEK);
  if (count <= 0) return count < 0 && errno == EAGAIN;
  if (first != kGreetingStart) {
    HandOverStockClient(std::move(arrival.socket), first == kTlsStart);
    return false;
  }
  arrival.handshake.emplace(access_, direct_method_, arrival.socket.get());
  return ContinueHandshake(arrival);
}

bool Listener::ContinueHandshake(Arrival& arrival) {
  ServerHandshake& handshake = *arrival.handshake;
  const int socket = arrival.socket.get();
  if (!ReceiveUpTo(socket, handshake.expected_bytes(), arrival.message)) return false;
  if (arrival.message.size() < handshake.expected_bytes()) return true;
  const std::string reply = handshake.Answer(std::exchange(arrival.message, {}));
  if (!handshake.outcome()) return SendShort(socket, reply);

  // The Gate hears of the outcome before the client can act on it.
  const absl::StatusOr<Terms>& terms = *handshake.outcome();
  if (!terms.ok() && !absl::IsUnavailable(terms.status()))
    gate_.Refuse(RemoteEnd(socket).ToString(), terms.status());
  if (terms.ok() && !terms->direct && !terms->ticket.empty()) gate_.Expect(terms->ticket);
  if (SendShort(socket, reply) && terms.ok() && !terms->encrypted)
    hand_over_(std::move(arrival.socket), terms->direct ? kDirect : kHttp2);
  return false;
}

// The second connection of one of Gradwire's own clients looks like a stock client's.
void Listener::HandOverStockClient(Descriptor socket, bool tls) {
  const Endpoint peer = RemoteEnd(socket.get());
  absl::Status status;
  if (!tls) {
    status = access_.CheckUnencrypted(peer, FindPeerUser(LocalEnd(socket.get()), peer));
  } else if (!access_.has_token() && !access_.has_tls()) {
    status =
        absl::UnauthenticatedError("it speaks TLS, but this process has no token or certificate");
  }
  if (status.ok()) return hand_over_(std::move(socket), tls ? kTls : kHttp2);
  if (absl::IsUnauthenticated(status)) gate_.Refuse(peer.ToString(), status);
}

}  // namespace gradwire
