#include "trainer/coordinator/coordinator.h"

#include <algorithm>

#include "common/base/invariant.h"
#include "common/base/random.h"
#include "common/base/report.h"
#include "common/checkpoint/page_batch.h"
#include "common/job/roster.h"

namespace gradwire {

using wire::ClusterView;

std::optional<ClusterView> Coordinator::Propose(absl::Span<const ReplicaStatus> replicas) {
  Decision decision = DecideView(job_.roster, job_.slices, job_.rejoins, replicas);
  waiting_for_ = decision.waiting_for;
  if (!decision.view) return std::nullopt;
  ClusterView& view = *decision.view;
  if (view.origin() == ClusterView::ORIGIN_INITIAL)
    actions_.failure.Update(job_.checkpoints.Choose(job_.plan, view));
  if (!actions_.failure.ok()) return std::nullopt;
  std::vector<Target> targets;
  for (uint32_t i = 0; i < replicas.size(); ++i) {
    if (std::ranges::count(view.out_of_sync(), i) == 0) targets.push_back({i, view.members()});
  }
  if (view.has_checkpoint())
    waiting_for_ = absl::StrCat("the pservers to load step ", view.checkpoint().step());
  if (view.origin() == ClusterView::ORIGIN_HANDOVER)
    waiting_for_ = "the pservers to move their shards";
  Install(view, std::move(targets));
  return view;
}

void Coordinator::Resync(ClusterView view, std::vector<Target> targets) {
  view.set_origin(ClusterView::ORIGIN_PEER);
  view.clear_checkpoint();
  waiting_for_ = "a replica to catch up";
  Install(std::move(view), std::move(targets));
}

void Coordinator::Install(ClusterView view, std::vector<Target> targets) {
  phase_ = kLoading;
  view_ = std::move(view);
  targets_ = std::move(targets);
  if (const CheckpointFolder* folder = job_.checkpoints.folder()) {
    if (mark_ == 0) mark_ = RandomAt(targets_[0].members, next_request_id_) | 1;
    const absl::Status marked = folder->Touch(CheckpointFolder::MarkName(mark_));
    if (!marked.ok()) return Fail(Annotate(marked, "--checkpoint_dir"));
  }
  for (const Target& target : targets_) {
    wire::OpenView& open = *AddRequest(target.replica).mutable_open_view();
    *open.mutable_view() = view_;
    open.mutable_view()->set_members(target.members);
    open.set_mark(mark_);
    open.set_source(target.source);
  }
}

void Coordinator::Answered(absl::Time now, const wire::Response& response) {
  const auto request = open_requests_.extract(response.id());
  if (!request) return;
  const uint32_t replica = request.mapped();
  if (response.result() == wire::Response::RESULT_NEEDS_PAGES && phase_ == kLoading) {
    const auto& partition = job_.plan.pservers(PartitionOf(job_.roster.layout(), replica));
    pages_[replica] =
        view_.has_checkpoint() ? job_.checkpoints.Pages(partition) : job_.initial_pages(partition);
    // Two batches are under way, so that one travels while the other is stored.
    SendPages(replica);
  } else if (response.result() != wire::Response::RESULT_DONE) {
    return HandleFailure(now, replica, response);
  }

  SendPages(replica);
  if (phase_ == kLoading && open_requests_.empty()) {
    phase_ = kActivating;
    for (const Target& target : targets_) AddRequest(target.replica).mutable_activate_view();
  }
  if (phase_ == kActivating && open_requests_.empty()) {
    resync_pause_ = absl::ZeroDuration();
    Abandon();
  }
}

void Coordinator::SendPages(uint32_t replica) {
  if (!pages_.contains(replica)) return;
  const absl::StatusOr<PageBatch> batch = PageBatch::Read(pages_[replica]);
  if (!batch.ok()) return Fail(batch.status());
  if (batch->last) pages_.erase(replica);
  wire::PageBatch headers;
  Payload payload = batch->Pack(headers);
  *AddRequest(replica, std::move(payload)).mutable_load_pages() = std::move(headers);
}

void Coordinator::HandleFailure(absl::Time now, uint32_t replica, const wire::Response& response) {
  const std::string error = Printable(response.error());
  const std::string pserver =
      absl::StrCat("pserver ", PserverOf(job_.roster.layout(), replica).id());
  if (response.result() == wire::Response::RESULT_DAMAGED) return Fail(absl::DataLossError(error));
  if (view_.origin() == ClusterView::ORIGIN_HANDOVER) {
    Abandon();
    // The replica that has found the state lost reports so, and the next view does without it.
    actions_.starts_over = response.result() == wire::Response::RESULT_LOST;
    if (actions_.starts_over) actions_.note = absl::StrCat("the shards cannot be moved: ", error);
    if (!actions_.starts_over) actions_.setback = absl::StrCat(pserver, ": ", error);
    return;
  }
  if (view_.origin() != ClusterView::ORIGIN_PEER) return Fail(Refused(pserver, ": ", error));
  Abandon();
  actions_.starts_over = true;
  actions_.note = absl::StrCat("warning: ", pserver, " has not caught up: ", error);
  resync_pause_ = std::min(2 * resync_pause_ + absl::Milliseconds(100), absl::Minutes(10));
  resync_after_ = now + resync_pause_;
}

// Only a damaged checkpoint leaves a way to go on, which is the checkpoint before it.
void Coordinator::Fail(const absl::Status& cause) {
  Abandon();
  actions_.starts_over = absl::IsDataLoss(cause) && view_.has_checkpoint();
  actions_.starts_over ? job_.checkpoints.Reject(cause) : actions_.failure.Update(cause);
}

void Coordinator::Abandon() {
  // Until every OpenView is answered, a pserver may still look for the mark.
  if (std::exchange(phase_, kIdle) == kActivating) RemoveMark();
  pages_.clear();
  open_requests_.clear();
  actions_.requests.clear();
  waiting_for_.clear();
}

void Coordinator::RemoveMark() {
  if (mark_ != 0)
    job_.checkpoints.folder()->Remove(CheckpointFolder::MarkName(std::exchange(mark_, 0)));
}

bool Coordinator::Needs(uint32_t replica) const {
  const bool copies = view_.origin() == ClusterView::ORIGIN_PEER;
  return installing() && std::ranges::any_of(targets_, [&](const Target& target) {
           return target.replica == replica || (copies && target.source == replica);
         });
}

wire::Request& Coordinator::AddRequest(uint32_t replica, Payload payload) {
  open_requests_[next_request_id_] = replica;
  actions_.requests.push_back({replica, {}, std::move(payload)});
  actions_.requests.back().body.set_id(next_request_id_++);
  return actions_.requests.back().body;
}

absl::Status Coordinator::CheckInvariants() const {
  // With no request open, nothing would ever move it on.
  GW_INVARIANT(installing() == !open_requests_.empty());
  GW_INVARIANT(phase_ == kLoading || pages_.empty());
  for (const auto& [id, replica] : open_requests_) GW_INVARIANT(Needs(replica));
  return absl::OkStatus();
}

}  // namespace gradwire
