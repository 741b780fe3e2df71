// An address is written as `host:port`, or as `[ipv6]:port`.

#pragma once

#include <functional>
#include <string>
#include <vector>

#include "absl/time/time.h"
#include "common/base/file.h"

namespace gradwire {

struct Endpoint {
  // An IPv6 address has no brackets here.
  std::string host;
  int port = 0;

  std::string ToString() const;
};

absl::StatusOr<Endpoint> ParseEndpoint(absl::string_view text);

// Returns whether every endpoint is written as a loopback address, so that the whole job shares
// this machine.
bool AllLoopback(const std::vector<std::string>& endpoints);

// Returns whether the host resolves to any address that is not loopback.
bool ReachesBeyondLoopback(const std::string& host);

// Waits until the host resolves, since a scheduler may publish a name only after its process has
// started. `interruption` is polled meanwhile, if it is set, and its error ends the wait.
absl::Status AwaitName(const std::string& host, absl::Duration timeout,
                       const std::function<absl::Status()>& interruption = nullptr);

// These return the two ends of a TCP socket, in numbers. For any other descriptor the port is 0.
Endpoint LocalEnd(int socket);
Endpoint RemoteEnd(int socket);

// Returns the address from which this machine would reach `host`. It sends nothing.
absl::StatusOr<std::string> LocalHostToward(const std::string& host);

// These check the flags that pservers and trainers share. The errors name the flag.
absl::Status CheckEndpointsFlag(const std::vector<std::string>& endpoints);
absl::Status CheckTimeoutFlag(absl::Duration timeout);

// A reservation is a socket that is bound but does not listen. While it is open, the kernel gives
// its port to no one who asks for any free port, yet a server that asks for it by number gets it.
struct PortReservation {
  Descriptor socket;
  int port = 0;
};

// Port 0 lets the kernel choose. Fails, with the reason, if any of the host's addresses is in use.
absl::StatusOr<PortReservation> ReservePort(const Endpoint& endpoint);

}  // namespace gradwire
