#include "collective/communicator.h"

#include <algorithm>
#include <map>
#include <numeric>
#include <set>

#include "absl/strings/str_join.h"
#include "collective/driver.h"
#include "common/base/environment.h"
#include "common/base/fingerprint.h"
#include "common/job/roles.h"
#include "common/plan/limits.h"
#include "common/transport/endpoint.h"

namespace gradwire::collective {
namespace {

absl::Status Validate(const Options& options) {
  if (options.world_size < 1 || options.world_size > kMaxTrainers) {
    return Invalid("the world size must be from 1 to ", kMaxTrainers, ", not ", options.world_size);
  }
  if (options.rank < 0 || options.rank >= options.world_size) {
    return Invalid("there is no rank ", options.rank, " in a world of ", options.world_size);
  }
  if (options.timeout < kMinTimeout) {
    return Invalid("the timeout must be at least ", absl::FormatDuration(kMinTimeout));
  }
  if (options.world_size == 1) return absl::OkStatus();
  if (options.master_addr.empty()) return Invalid("a world of several ranks needs MASTER_ADDR");
  if (!options.exchange && (options.master_port < 1 || options.master_port > 65535)) {
    return Invalid("a world of several ranks needs a MASTER_PORT from 1 to 65535");
  }
  return absl::OkStatus();
}

absl::StatusOr<std::shared_ptr<Driver>> Join(const Options& options) {
  GW_ASSIGN_OR_RETURN(const Route route, ParseRoute(options.transport));
  if (options.world_size == 1)
    return std::make_shared<Driver>(0, nullptr, Mesh{{0}, {options.timeout}});
  GW_ASSIGN_OR_RETURN(const Access access, Access::Load(options.access));
  GW_RETURN_IF_ERROR(AwaitName(options.master_addr, options.timeout, options.interruption));
  GW_ASSIGN_OR_RETURN(const std::string host, AdvertisedHost(options));
  // Otherwise the kernel may pick the master's port, which is still free, for this listener.
  absl::StatusOr<PortReservation> master_port;
  const std::string listen = options.listen.empty() ? host : options.listen;
  if (!options.exchange) master_port = ReservePort({listen, options.master_port});
  auto transport = std::make_unique<Transport>(kExchangeMethod, route, access);
  GW_ASSIGN_OR_RETURN(const std::string bound, transport->Listen(Endpoint{listen, 0}.ToString()));
  const std::string address = Endpoint{host, ParseEndpoint(bound)->port}.ToString();

  GW_ASSIGN_OR_RETURN(const std::vector<std::string> addresses,
                      options.exchange ? options.exchange(address)
                                       : ExchangeThroughMaster(options, access, address));
  master_port = absl::CancelledError();
  if (addresses.size() != static_cast<size_t>(options.world_size)) {
    return Invalid("the rendezvous gave ", addresses.size(), " addresses for ", options.world_size,
                   " ranks");
  }
  GW_ASSIGN_OR_RETURN(Mesh mesh, ConnectMesh(options, addresses, *transport));
  auto driver = std::make_shared<Driver>(options.rank, std::move(transport), std::move(mesh));
  GW_RETURN_IF_ERROR(driver->Start());
  return driver;
}

std::vector<int> FirstRanks(int count) {
  std::vector<int> ranks(count);
  std::iota(ranks.begin(), ranks.end(), 0);
  return ranks;
}

}  // namespace

absl::StatusOr<Options> Options::FromEnvironment() {
  Options options;
  JobPosition job;
  std::optional<int> port;
  std::optional<absl::Duration> timeout;
  GW_RETURN_IF_ERROR(job.ReadRanks());
  GW_RETURN_IF_ERROR(ReadAccessVariables(options.access));
  GW_RETURN_IF_ERROR(ReadVariable(env::kMasterPort, port));
  GW_RETURN_IF_ERROR(ReadVariable(env::kTimeout, timeout));
  options.world_size = job.trainers.value_or(1);
  // -1 unless the caller sets it, so that ranks that lack RANK do not all take 0.
  options.rank = job.trainer_id.value_or(options.world_size == 1 ? 0 : -1);
  options.master_port = port.value_or(0);
  options.timeout = timeout.value_or(options.timeout);
  ReadText(env::kMasterAddr, options.master_addr);
  ReadText(env::kListen, options.listen);
  ReadText(env::kAdvertise, options.advertise);
  ReadText(env::kTransport, options.transport);
  return options;
}

struct Communicator::State {
  const std::shared_ptr<Driver> driver;
  Mutex mutex;
  // How many groups of these ranks there are.
  std::map<std::vector<int>, uint64_t> groups ABSL_GUARDED_BY(mutex);
};

absl::StatusOr<std::unique_ptr<Communicator>> Communicator::Connect(const Options& options) {
  if (options.rank == -1) return Invalid("a world of several ranks needs RANK");
  GW_RETURN_IF_ERROR(Validate(options));
  GW_ASSIGN_OR_RETURN(const std::shared_ptr<Driver> driver, Join(options));
  return std::unique_ptr<Communicator>(new Communicator(driver, options.world_size));
}

Communicator::Communicator(const std::shared_ptr<Driver>& driver, int world_size)
    : state_(new State{driver}), world_(driver, 0, FirstRanks(world_size)) {}

Communicator::~Communicator() { state_->driver->Close(); }

const std::vector<std::string>& Communicator::addresses() const {
  return state_->driver->addresses();
}

absl::StatusOr<Group> Communicator::NewGroup(const std::vector<int>& ranks) {
  const std::set<int> distinct(ranks.begin(), ranks.end());
  if (!distinct.contains(world_.rank()) || distinct.size() != ranks.size() ||
      *distinct.begin() < 0 || *distinct.rbegin() >= world_.size()) {
    return Invalid("a group needs distinct ranks below ", world_.size(),
                   ", among them this one, not [", absl::StrJoin(ranks, ", "), "]");
  }
  MutexLock lock(state_->mutex);
  return Group(state_->driver, Fingerprint(AsBytes(absl::MakeSpan(ranks)), ++state_->groups[ranks]),
               ranks);
}

}  // namespace gradwire::collective
