#include "tools/launch/cluster.h"

#include <unistd.h>

#include "absl/strings/str_join.h"
#include "common/job/roster_file.h"
#include "common/process/launcher_heartbeat.h"

namespace gradwire {
namespace {

constexpr char kLoopback[] = "127.0.0.1";

}  // namespace

absl::StatusOr<std::string> Cluster::EndpointOf(uint32_t pserver) {
  while (ports_.size() <= pserver) {
    GW_ASSIGN_OR_RETURN(PortReservation port, ReservePort({kLoopback, 0}));
    ports_.push_back(std::move(port));
  }
  return Endpoint{kLoopback, ports_[pserver].port}.ToString();
}

std::string Cluster::RosterFileOf(uint32_t pserver) const {
  return absl::StrCat(options_.folder, "/pserver-", pserver, ".roster");
}

void Cluster::ForgetRosters() const {
  for (uint32_t id = 0; id < ports_.size(); ++id) unlink(RosterFileOf(id).c_str());
}

absl::Status Cluster::Begin(int pservers, int trainers) {
  job_ = {.endpoints = std::vector<std::string>(pservers),
          .trainers = trainers,
          .timeout = options_.timeout};
  for (int id = 0; id < pservers; ++id) {
    GW_ASSIGN_OR_RETURN((*job_.endpoints)[id], EndpointOf(id));
  }
  ForgetRosters();
  roster_ = FirstRoster(endpoints(), trainers, 1);
  has_roster_file_ = false;
  if (common_.empty()) {
    AccessOptions access = options_.access;
    GW_RETURN_IF_ERROR(ReadAccessVariables(access));
    if (!options_.alone) GW_RETURN_IF_ERROR(files_.Write(access));
    common_ = AccessVariables(access);
    common_[kHeartbeatFileVariable] = files_.heartbeat();
  }

  for_trainers_ = TrainerVariables(options_.alone ? JobPosition() : job_);
  for_trainers_.merge(Environment(options_.environment));
  if (options_.alone) return absl::OkStatus();
  if (pservers > 0) for_trainers_[kTogetherFileVariable] = files_.together();
  // Not held, since the program that binds it may not allow for that.
  GW_ASSIGN_OR_RETURN(const PortReservation master, ReservePort({kLoopback, 0}));
  for_trainers_[env::kMasterAddr] = kLoopback;
  for_trainers_[env::kMasterPort] = absl::StrCat(master.port);
  return absl::OkStatus();
}

absl::StatusOr<Process> Cluster::NewProcess(Process::Role role, uint32_t id) {
  Process process{role, id};
  if (role == Process::kTrainer) {
    process.command = options_.command;
    process.environment = for_trainers_;
    if (!options_.alone)
      process.environment[env::kRank] = process.environment[env::kLocalRank] = absl::StrCat(id);
  } else if (role == Process::kPserver) {
    GW_ASSIGN_OR_RETURN(const std::string endpoint, EndpointOf(id));
    process.command = PserverArguments(job_, endpoint, options_.checkpoint_dir);
    process.command.insert(process.command.begin(), SiblingProgram("gradwire-pserver"));
    if (id >= endpoints().size()) process.command.push_back(absl::StrCat("--pserver_id=", id));
    process.environment[kRosterFileVariable] = RosterFileOf(id);
    unlink(RosterFileOf(id).c_str());
  } else {
    process.command = {SiblingProgram("gradwire"), "resize",
                       "--endpoints=" + absl::StrJoin(listed_, ","),
                       absl::StrCat("--lost_trainers=", id)};
  }
  process.environment.merge(Environment(common_));
  if (role == Process::kPserver) process.environment.merge(Environment(options_.environment));
  return process;
}

absl::Status Cluster::Review(std::deque<Process>& processes) {
  for (uint32_t id = 0; id < ports_.size(); ++id) {
    const std::optional<wire::Roster> roster = ReadRosterFile(RosterFileOf(id));
    has_roster_file_ |= roster.has_value();
    if (!roster || IsNewer(roster_, *roster)) continue;
    if (IsNewer(*roster, roster_)) roster_ = *roster;
    if (!roster->has_handover()) roster_.clear_handover();
  }
  guests_ = {roster_.trainers().begin(), roster_.trainers().end()};
  std::map<uint32_t, std::string> pservers;
  for (Process& process : processes) {
    // A pserver that is being drained still has state that nobody else has.
    process.is_member = process.role == Process::kTrainer ? RankOf(roster_, process.id).has_value()
                        : process.role == Process::kPserver
                            ? PositionOf(roster_.layout(), process.id) ||
                                  PositionOf(roster_.handover().source(), process.id)
                            : false;
    if (process.role == Process::kTrainer) {
      process.retired = !process.running() && (process.retired || !process.is_member);
      process.is_member &= !process.retired;
      if (process.is_member) guests_.erase(process.id);
    }
    process.was_member |= process.is_member;
    // A pserver may have missed the last roster, and those that had it may be gone.
    if (process.role == Process::kPserver && process.is_member && !process.running() &&
        roster_.epoch() > 0) {
      GW_RETURN_IF_ERROR(WriteRosterFile(RosterFileOf(process.id), roster_));
    }
    if (process.role != Process::kPserver ||
        !(process.is_member || (process.running() && !process.was_member)))
      continue;
    GW_ASSIGN_OR_RETURN(pservers[process.id], EndpointOf(process.id));
  }
  std::vector<std::string> listed;
  listed.reserve(pservers.size());
  for (const auto& [id, endpoint] : pservers) listed.push_back(endpoint);
  return std::exchange(listed_, listed) == listed ? absl::OkStatus()
                                                  : files_.WriteEndpoints(listed);
}

bool Cluster::MayLose(const Process& process) const {
  return has_roster_file_ && process.role == Process::kTrainer && RankOf(roster_, process.id) > 0;
}

bool Cluster::IsBeingAdded(const Process& process) const {
  return process.role == Process::kPserver && roster_.has_handover() &&
         !PositionOf(roster_.handover().source(), process.id);
}

}  // namespace gradwire
