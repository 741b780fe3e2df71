#include "common/transport/endpoint.h"

#include <netdb.h>
#include <netinet/in.h>
#include <sys/socket.h>

#include <algorithm>
#include <cerrno>
#include <set>
#include <thread>

#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/strip.h"
#include "common/base/clock.h"
#include "common/base/report.h"
#include "common/plan/limits.h"
#include "common/transport/resources.h"
#include "common/transport/sockets.h"

namespace gradwire {
namespace {

absl::StatusOr<std::vector<SocketAddress>> Resolve(const Endpoint& endpoint,
                                                   const std::string& context) {
  absl::StatusOr<std::vector<SocketAddress>> addresses = gradwire::Resolve(endpoint);
  GW_RETURN_IF_ERROR(Annotate(addresses.status(), context));
  return addresses;
}

Endpoint InNumbers(const sockaddr* address, socklen_t size) {
  char host[NI_MAXHOST], port[NI_MAXSERV];
  if ((address->sa_family != AF_INET && address->sa_family != AF_INET6) ||
      getnameinfo(address, size, host, sizeof host, port, sizeof port,
                  NI_NUMERICHOST | NI_NUMERICSERV)) {
    return {};
  }
  // A socket for both families writes an IPv4 address this way.
  const bool mapped = absl::StrContains(host, '.');
  return {std::string(mapped ? absl::StripPrefix(host, "::ffff:") : host), std::atoi(port)};
}

// `call` is getsockname or getpeername.
template <typename Call>
Endpoint EndOf(int socket, Call call) {
  sockaddr_storage storage{};
  sockaddr* address = reinterpret_cast<sockaddr*>(&storage);
  socklen_t size = sizeof storage;
  return call(socket, address, &size) == 0 ? InNumbers(address, size) : Endpoint();
}

// On failure the result is not valid, and errno says why.
PortReservation Bind(const SocketAddress& address) {
  Descriptor fd = NewTcpSocket(address);
  const int on = 1;
  if (!fd.valid() || setsockopt(fd.get(), SOL_SOCKET, SO_REUSEADDR, &on, sizeof on) ||
      bind(fd.get(), address.get(), address.size)) {
    return {};
  }
  const int port = LocalEnd(fd.get()).port;
  return {std::move(fd), port};
}

}  // namespace

std::string Endpoint::ToString() const {
  return absl::StrContains(host, ':') ? absl::StrCat("[", host, "]:", port)
                                      : absl::StrCat(host, ":", port);
}

absl::StatusOr<Endpoint> ParseEndpoint(absl::string_view text) {
  const size_t colon = text.rfind(':');
  absl::string_view host = text.substr(0, colon);
  const bool bracketed = absl::StartsWith(host, "[") && absl::EndsWith(host, "]");
  if (bracketed) host = host.substr(1, host.size() - 2);
  uint32_t port = 0;
  if (colon == text.npos || host.empty() ||
      host.find_first_of(bracketed ? "[]/ " : "[]/ :") != host.npos ||
      !absl::SimpleAtoi(text.substr(colon + 1), &port) || port > 65535) {
    return Invalid("'", text, "' is not an address of the form host:port");
  }
  return Endpoint{std::string(host), static_cast<int>(port)};
}

bool AllLoopback(const std::vector<std::string>& endpoints) {
  return std::all_of(endpoints.begin(), endpoints.end(), [](absl::string_view endpoint) {
    return absl::StartsWith(endpoint, "127.") || absl::StartsWith(endpoint, "localhost:") ||
           absl::StartsWith(endpoint, "[::1]:");
  });
}

bool ReachesBeyondLoopback(const std::string& host) {
  for (const SocketAddress& address :
       Resolve({host, 1}, "").value_or(std::vector<SocketAddress>())) {
    if (!AllLoopback({InNumbers(address.get(), address.size).ToString()})) return true;
  }
  return false;
}

absl::Status AwaitName(const std::string& host, absl::Duration timeout,
                       const std::function<absl::Status()>& interruption) {
  const double deadline = MonotonicSeconds() + absl::ToDoubleSeconds(timeout);
  const std::string context =
      absl::StrCat("the name ", host, " did not resolve within ", absl::FormatDuration(timeout));
  for (bool told = false;; std::this_thread::sleep_for(std::chrono::milliseconds(200))) {
    absl::Status status = Resolve({host, 1}, context).status();
    if (status.ok()) return status;
    if (MonotonicSeconds() > deadline) return TimedOut(status.message());
    if (!std::exchange(told, true)) Log(absl::StrCat("waiting for the name ", host, " to resolve"));
    if (interruption) GW_RETURN_IF_ERROR(interruption());
  }
}

Endpoint LocalEnd(int socket) { return EndOf(socket, getsockname); }
Endpoint RemoteEnd(int socket) { return EndOf(socket, getpeername); }

absl::StatusOr<std::string> LocalHostToward(const std::string& host) {
  const std::string context = "cannot find a route to " + host;
  GW_ASSIGN_OR_RETURN(const auto addresses, Resolve({host, 1}, context));
  for (const SocketAddress& address : addresses) {
    // Connecting a datagram socket only chooses its route.
    const Descriptor probe(socket(address.storage.ss_family, SOCK_DGRAM | SOCK_CLOEXEC, 0));
    if (probe.valid() && connect(probe.get(), address.get(), address.size) == 0)
      return LocalEnd(probe.get()).host;
  }
  return Refused(context, ": ", DescribeError(errno));
}

absl::Status CheckEndpointsFlag(const std::vector<std::string>& endpoints) {
  if (endpoints.empty() || endpoints.size() > kMaxPservers) {
    return Invalid("--endpoints must list from 1 to ", kMaxPservers, " pservers, as host:port,...");
  }
  std::set<std::string> seen;
  for (const std::string& endpoint : endpoints) {
    GW_RETURN_IF_ERROR(Annotate(ParseEndpoint(endpoint).status(), "--endpoints"));
    if (!seen.insert(endpoint).second) return Invalid("--endpoints lists ", endpoint, " twice");
  }
  return absl::OkStatus();
}

absl::Status CheckTimeoutFlag(absl::Duration timeout) {
  if (timeout >= kMinTimeout && timeout <= kMaxTimeout) return absl::OkStatus();
  return Invalid("--timeout must be from ", absl::FormatDuration(kMinTimeout), " to ",
                 absl::FormatDuration(kMaxTimeout), ", not ", absl::FormatDuration(timeout));
}

absl::StatusOr<PortReservation> ReservePort(const Endpoint& endpoint) {
  const std::string context = "cannot listen on " + endpoint.ToString();
  GW_ASSIGN_OR_RETURN(const auto addresses, Resolve(endpoint, context));
  PortReservation reservation;
  for (const SocketAddress& address : addresses) {
    if (PortReservation bound = Bind(address); bound.socket.valid()) {
      reservation = std::move(bound);
    } else if (errno == EADDRINUSE) {
      return SystemError(context);
    }
  }
  if (!reservation.socket.valid()) return Refused(context, ": ", DescribeError(errno));
  return reservation;
}

}  // namespace gradwire
