// How ranks find each other. Each function waits at most the options' timeout, and its error names
// the ranks that are absent.

#pragma once

#include <string>
#include <vector>

#include "collective/communicator.h"
#include "common/transport/transport.h"

namespace gradwire::collective {

inline constexpr char kRendezvousMethod[] = "/gradwire.wire.Collective/Rendezvous";
inline constexpr char kExchangeMethod[] = "/gradwire.wire.Collective/Exchange";

// The host that the user has named for the others to reach this rank by, or empty.
std::string NamedHost(const Options& options);
// That host, or else this one's address toward the master, whose name must resolve.
absl::StatusOr<std::string> AdvertisedHost(const Options& options);

// Returns every rank's address, by way of rank 0 at the master address. The port is free again
// before any rank gets past ConnectMesh, so the program can use it for something else.
absl::StatusOr<std::vector<std::string>> ExchangeThroughMaster(const Options& options,
                                                               const Access& access,
                                                               const std::string& address);

struct Mesh {
  // By rank; this one's own stream is 0.
  std::vector<StreamId> streams;
  std::vector<absl::Duration> timeouts;
  std::vector<std::string> addresses;
  // What ranks that were ready sooner have sent already.
  std::vector<Transport::Event> backlog;
};

// Gives this rank a stream to every other. `transport` listens on this rank's address.
absl::StatusOr<Mesh> ConnectMesh(const Options& options, const std::vector<std::string>& addresses,
                                 Transport& transport);

}  // namespace gradwire::collective
