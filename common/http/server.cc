#include "common/http/server.h"

#include <poll.h>
#include <sys/eventfd.h>

#include <csignal>
#include <future>
#include <list>

#include "common/http/connection.h"
#include "common/transport/sockets.h"

namespace gradwire::http {
namespace {

// Further clients wait in the kernel's queue.
constexpr size_t kMaxConnections = 1000;
constexpr int kPollMilliseconds = 50;

bool HasEnded(const std::future<void>& work) {
  return work.wait_for(std::chrono::seconds(0)) == std::future_status::ready;
}

}  // namespace

Server::Server(const Access& access, Endpoint endpoint, std::vector<Descriptor> sockets)
    : access_(&access),
      endpoint_(std::move(endpoint)),
      sockets_(std::move(sockets)),
      tls_(nullptr, SSL_CTX_free) {
  endpoint_.port = LocalEnd(sockets_[0].get()).port;
}

absl::StatusOr<Server> Server::Listen(const Endpoint& endpoint, const Access& access) {
  GW_RETURN_IF_ERROR(access.CheckListen(endpoint));
  GW_ASSIGN_OR_RETURN(std::vector<Descriptor> sockets, ListenOn(endpoint));
  Server server(access, endpoint, std::move(sockets));
  if (!access.has_tls() && !access.has_token()) return server;
  server.tls_.reset(SSL_CTX_new(TLS_server_method()));
  if (!server.tls_ || !DemandMutualTls(access.Identity(), server.tls_.get()))
    return Refused("OpenSSL does not take the certificates");
  return server;
}

std::string Server::Url() const {
  const bool needs_tls = access_->has_tls() || (tls_ && ReachesBeyondLoopback(endpoint_.host));
  return absl::StrCat(needs_tls ? "https://" : "http://", endpoint_.ToString());
}

absl::Status Server::Serve(Service& service, const std::function<bool()>& should_stop) {
  std::signal(SIGPIPE, SIG_IGN);
  const Descriptor stop(eventfd(0, EFD_CLOEXEC));
  if (!stop.valid()) return SystemError("cannot make an event");
  const Connection::Setup setup{service, *access_, tls_.get(), stop.get()};
  std::vector<pollfd> listeners;
  listeners.reserve(sockets_.size());
  for (const Descriptor& socket : sockets_) listeners.push_back({socket.get(), POLLIN});
  // Each waits for its thread when it is destroyed.
  std::list<std::future<void>> connections;
  for (bool can_accept = true; !should_stop();) {
    connections.remove_if(HasEnded);
    can_accept &= connections.size() < kMaxConnections;
    const int ready = poll(listeners.data(), can_accept ? listeners.size() : 0, kPollMilliseconds);
    can_accept = true;
    for (size_t i = 0; ready > 0 && i < listeners.size(); ++i) {
      Descriptor socket(accept4(listeners[i].fd, nullptr, nullptr, SOCK_NONBLOCK | SOCK_CLOEXEC));
      can_accept &= socket.valid() || errno == EAGAIN;
      if (!socket.valid()) continue;
      const auto own = std::make_shared<Descriptor>(std::move(socket));
      try {
        connections.push_back(std::async(
            std::launch::async, [&setup, own] { Connection(setup, std::move(*own)).Serve(); }));
      } catch (const std::system_error&) {
        // There is no room for another thread, so this connection closes and later ones wait.
        can_accept = false;
      }
    }
  }
  sockets_.clear();
  eventfd_write(stop.get(), 1);
  return absl::OkStatus();
}

}  // namespace gradwire::http
