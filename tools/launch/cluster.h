#pragma once

#include <set>

#include "common/job/roster.h"
#include "common/transport/endpoint.h"
#include "tools/launch/job_files.h"
#include "tools/launch/launcher.h"
#include "tools/launch/process.h"

namespace gradwire {

// A launcher's job as a cluster: the command of each process, and who belongs to the job by now. A
// process always gets the flags of the job's first size, since the pservers tell it the rest.
class Cluster {
 public:
  // Both must outlive it.
  Cluster(const LaunchOptions& options, JobFiles& files) : options_(options), files_(files) {}
  ~Cluster() { ForgetRosters(); }

  // Begins a job of this size. An earlier one's pservers keep their ports.
  absl::Status Begin(int pservers, int trainers);
  // The endpoints with which the job has begun.
  const std::vector<std::string>& endpoints() const { return *job_.endpoints; }

  absl::StatusOr<Process> NewProcess(Process::Role role, uint32_t id);

  // Reads the pservers' rosters, marks the members among the processes, and lists the pservers that
  // are members or are running for `gradwire status`. A pserver that is down gets the newest
  // roster.
  absl::Status Review(std::deque<Process>& processes);
  // These four go by the last Review.
  const wire::Roster& roster() const { return roster_; }
  // The ids of the job's trainers that the launcher has not started.
  const std::set<uint32_t>& guests() const { return guests_; }
  // Whether the job may be able to go on without this trainer.
  bool MayLose(const Process& process) const;
  // Whether the process is a pserver that is being added, whose loss only undoes that.
  bool IsBeingAdded(const Process& process) const;

 private:
  absl::StatusOr<std::string> EndpointOf(uint32_t pserver);
  std::string RosterFileOf(uint32_t pserver) const;
  void ForgetRosters() const;

  const LaunchOptions& options_;
  JobFiles& files_;
  JobPosition job_;
  // The variables of every process, and those that the trainers have as well.
  Environment common_;
  Environment for_trainers_;
  // By id. They are held to the end, so that no other program is given a pserver's port.
  std::deque<PortReservation> ports_;
  wire::Roster roster_;
  std::set<uint32_t> guests_;
  bool has_roster_file_ = false;
  std::vector<std::string> listed_;
};

}  // namespace gradwire
