#pragma once

#include <map>

#include "absl/time/time.h"
#include "common/checkpoint/source.h"
#include "proto/internal/pserver.pb.h"
#include "trainer/coordinator/decision.h"

namespace gradwire {

// Decides the job's views, and installs each on its replicas: it has them open the view, sends the
// pages that they cannot get themselves, and has them activate it. It does the same for a replica
// that catches up. It runs in the lead, off the steps' path, and knows nothing of streams.
//
// It keeps nothing that a crash could lose. A restarted lead makes a new Coordinator, which
// decides from the replicas' reports.
class Coordinator {
 public:
  struct Job {
    // The plan, the roster and the checkpoints must outlive the Coordinator.
    const v1::Plan& plan;
    const wire::Roster& roster;
    uint32_t slices = 0;
    // The trainers can take up the job at any step.
    bool rejoins = false;
    CheckpointSource& checkpoints;
    // Gives the pages of a partition's initial values.
    std::function<PageSource(const v1::PserverProgram&)> initial_pages;
  };

  // A replica that gets a view.
  struct Target {
    uint32_t replica = 0;
    // The members in its report.
    uint64_t members = 0;
    // If it catches up: the replica that it copies.
    uint32_t source = 0;
  };

  struct Actions {
    struct Request {
      uint32_t replica = 0;
      // Its id is kFirstRequestId or higher.
      wire::Request body;
      Payload payload;
    };

    std::vector<Request> requests;
    // The view cannot be installed, and the lead should attach to its targets anew.
    bool starts_over = false;
    // If it is not empty, the handover has failed for this reason, and should be undone.
    std::string setback;
    // A line for the log.
    std::string note;
    // If not OK, the job cannot go on.
    absl::Status failure;
  };
  static constexpr uint64_t kFirstRequestId = uint64_t{1} << 63;

  explicit Coordinator(Job job) : job_(std::move(job)) {}
  Coordinator(const Coordinator&) = delete;
  ~Coordinator() { RemoveMark(); }

  // Begins to install a view if the reports allow one. Returns that view.
  std::optional<wire::ClusterView> Propose(absl::Span<const ReplicaStatus> replicas);
  // Whether replicas should catch up after the next step. After a failure they wait ever longer,
  // since each try holds up the job.
  bool MayResync(absl::Time now) const { return now >= resync_after_; }
  // Begins to bring replicas up to the version of `view`, while the trainers wait.
  void Resync(wire::ClusterView view, std::vector<Target> targets);
  void Answered(absl::Time now, const wire::Response& response);
  // Gives up the view that is being installed. Its open requests need no response.
  void Abandon();

  // What the calls since the last one have brought about.
  Actions TakeActions() { return std::exchange(actions_, {}); }
  bool installing() const { return phase_ != kIdle; }
  // Whether the view that is being installed needs this replica.
  bool Needs(uint32_t replica) const;
  // Completes "waiting for", or is empty.
  const std::string& waiting_for() const { return waiting_for_; }

  absl::Status CheckInvariants() const;

 private:
  // Each phase ends when all its requests are answered.
  enum Phase { kIdle, kLoading, kActivating };

  void Install(wire::ClusterView view, std::vector<Target> targets);
  void SendPages(uint32_t replica);
  void HandleFailure(absl::Time now, uint32_t replica, const wire::Response& response);
  void Fail(const absl::Status& cause);
  void RemoveMark();
  wire::Request& AddRequest(uint32_t replica, Payload payload = {});

  const Job job_;
  Phase phase_ = kIdle;
  wire::ClusterView view_;
  std::vector<Target> targets_;
  // The file in the checkpoint folder by which the pservers see that they share it, or 0.
  uint64_t mark_ = 0;
  // By replica: the pages that are still to be sent.
  std::map<uint32_t, PageSource> pages_;
  // The replica of each open request, by id.
  std::map<uint64_t, uint32_t> open_requests_;
  uint64_t next_request_id_ = kFirstRequestId;
  absl::Time resync_after_ = absl::InfinitePast();
  absl::Duration resync_pause_;
  std::string waiting_for_;
  Actions actions_;
};

}  // namespace gradwire
