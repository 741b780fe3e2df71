// Addresses: `host:port`, or `[ipv6]:port`.

#pragma once

#include <functional>
#include <string>
#include <vector>

#include "absl/time/time.h"
#include "common/base/file.h"

namespace gradwire {

struct Endpoint {
  // Without brackets.
  std::string host;
  int port = 0;

  std::string ToString() const;
};

absl::StatusOr<Endpoint> ParseEndpoint(absl::string_view text);

// Whether every one is written as a loopback address, so that the whole job shares this machine.
bool AllLoopback(const std::vector<std::string>& endpoints);

// Whether the host resolves to any address that is not loopback.
bool ReachesBeyondLoopback(const std::string& host);

// Waits until the host resolves, since a scheduler may publish a name only after its process has
// started. `interruption` is polled meanwhile, if it is set, and its error ends the wait.
absl::Status AwaitName(const std::string& host, absl::Duration timeout,
                       const std::function<absl::Status()>& interruption = nullptr);

// The two ends of a TCP socket, in numbers. Of anything else, the port is 0.
Endpoint LocalEnd(int socket);
Endpoint RemoteEnd(int socket);

// The address from which this machine would reach `host`. It sends nothing.
absl::StatusOr<std::string> LocalHostToward(const std::string& host);

// Checks of the flags that pservers and trainers share. The errors name the flag.
absl::Status CheckEndpointsFlag(const std::vector<std::string>& endpoints);
absl::Status CheckTimeoutFlag(absl::Duration timeout);

// A socket that is bound but does not listen. While it is open the kernel gives the port to no one
// who asks for any free port, yet a server that asks for this one by number gets it.
struct PortReservation {
  Descriptor socket;
  int port = 0;
};

// Port 0 lets the kernel choose. Fails, with the reason, if any of the host's addresses is in use.
absl::StatusOr<PortReservation> ReservePort(const Endpoint& endpoint);

}  // namespace gradwire
