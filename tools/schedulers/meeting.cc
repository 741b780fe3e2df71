#include "tools/schedulers/meeting.h"

#include "common/collective/rendezvous.h"

namespace gradwire {
namespace {

absl::Status ChooseHosts(collective::Options& tasks) {
  GW_RETURN_IF_ERROR(AwaitName(tasks.master_addr, tasks.timeout));
  // Debian gives a machine's own name a loopback address, where no other machine could reach it.
  if (collective::NamedHost(tasks).empty() && !ReachesBeyondLoopback(tasks.master_addr) &&
      !AllLoopback({Endpoint{tasks.master_addr}.ToString()})) {
    tasks.advertise = tasks.master_addr;
    if (tasks.listen.empty()) tasks.listen = "0.0.0.0";
  }
  GW_ASSIGN_OR_RETURN(tasks.advertise, collective::AdvertisedHost(tasks));
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<Assignment> Meet(collective::Options tasks, const Access& access, int pservers) {
  GW_RETURN_IF_ERROR(ChooseHosts(tasks));
  Assignment own{.listen = tasks.listen.empty() ? tasks.advertise : tasks.listen};
  GW_RETURN_IF_ERROR(access.CheckListen({own.listen}));
  GW_ASSIGN_OR_RETURN(own.port, ReservePort({own.listen, 0}));
  own.address = {tasks.advertise, own.port.port};
  GW_ASSIGN_OR_RETURN(const std::vector<std::string> addresses,
                      collective::ExchangeThroughMaster(tasks, access, own.address.ToString()));
  const int size = tasks.world_size;

  std::vector<std::string> endpoints;
  int trainers = 0;
  for (int task = 0; task < size; ++task) {
    GW_ASSIGN_OR_RETURN(const Endpoint address, ParseEndpoint(addresses[task]));
    if (task == 0) own.master = address;
    if ((task + 1) * pservers / size > task * pservers / size) {
      endpoints.push_back(addresses[task]);
      continue;
    }
    if (task == tasks.rank) {
      own.job.trainer_id = trainers;
      own.local_rank = own.local_trainers;
    }
    ++trainers;
    own.local_trainers += address.host == own.address.host;
  }
  own.job.endpoints = endpoints;
  own.job.trainers = trainers;
  return own;
}

}  // namespace gradwire
