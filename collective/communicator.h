#pragma once

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "collective/group.h"
#include "common/transport/access_options.h"

namespace gradwire::collective {

struct Options {
  // From RANK, WORLD_SIZE, MASTER_ADDR, MASTER_PORT, GRADWIRE_TIMEOUT, GRADWIRE_LISTEN,
  // GRADWIRE_ADVERTISE, GRADWIRE_TRANSPORT, and those for who may connect. With none of them, a
  // world of one.
  static absl::StatusOr<Options> FromEnvironment();

  int rank = 0;
  int world_size = 1;
  // Where rank 0 meets the others.
  std::string master_addr;
  int master_port = 0;
  // How long to wait for a rank that has not joined or is silent, or in a deadlock. A rank that is
  // alive and busy is waited for without limit.
  absl::Duration timeout = absl::Seconds(60);
  // The host that this rank binds, and the one that its peers connect to. Both are by default its
  // own address on the way to `master_addr`.
  std::string listen;
  std::string advertise;

  // If set, it replaces the meeting at `master_port`: it publishes this rank's address, and returns
  // every rank's.
  std::function<absl::StatusOr<std::vector<std::string>>(const std::string& address)> exchange;
  // If set, it is polled while the ranks meet, and its error ends that.
  std::function<absl::Status()> interruption;
  // "auto" takes the fastest channel to each rank, "tcp" shares no memory, and "grpc" sends every
  // byte through gRPC.
  std::string transport = "auto";
  AccessOptions access;
};

// A process's connections to all the ranks of a job. Thread-safe.
class Communicator {
 public:
  // Returns once every rank has joined.
  static absl::StatusOr<std::unique_ptr<Communicator>> Connect(const Options& options);
  // Calls that are not done fail, on every member, and so do later ones.
  ~Communicator();

  const Group& world() const { return world_; }
  // Where each rank listens; empty in a world of one.
  const std::vector<std::string>& addresses() const;

  // A group of some ranks, in that order, among them this one. It takes no communication. Members
  // that make several groups of the same ranks must make them in the same order.
  absl::StatusOr<Group> NewGroup(const std::vector<int>& ranks);

 private:
  struct State;
  Communicator(const std::shared_ptr<Driver>& driver, int world_size);

  const std::unique_ptr<State> state_;
  const Group world_;
};

}  // namespace gradwire::collective
