// The part of a Server that serves resizes: the candidates, the requests, and a new roster.

#include "common/job/roster.h"
#include "pserver/core/server.h"

namespace gradwire::pserver {

absl::Status Server::HandleCandidate(StreamId stream, const std::string& peer,
                                     const wire::Join& join) {
  if (phase_ == kEnding) return JobHasFinished();
  GW_RETURN_IF_ERROR(lobby_.CheckRoom(join, members_));
  if (!knows_job()) return absl::UnavailableError("none of the job's own trainers has joined yet");
  GW_RETURN_IF_ERROR(CheckSameJob(join, job_));
  const Lobby::Candidate old =
      std::exchange(lobby_.candidates[join.trainer()], {stream, peer, now_, now_});
  if (old.stream != 0)
    effects_.closes.push_back(
        {old.stream, absl::UnavailableError("a newer stream replaced this one")});
  effects_.sends.push_back({stream, WelcomeFor(0)});
  SendChanges();
  return absl::OkStatus();
}

void Server::CandidateGone(uint32_t id) {
  lobby_.candidates.erase(id);
  SendChanges();
}

void Server::TendCandidates(absl::Duration interval) {
  for (auto next = lobby_.candidates.begin(); next != lobby_.candidates.end();) {
    auto& [id, candidate] = *next++;
    if (now_ - candidate.last_heard > members_.timeout() / 2) {
      effects_.closes.push_back({candidate.stream, absl::UnavailableError("it has fallen silent")});
      CandidateGone(id);
    } else if (now_ - candidate.last_sent >= interval) {
      candidate.last_sent = now_;
      effects_.sends.push_back({candidate.stream, Heartbeat()});
    }
  }
}

void Server::CloseCandidates(const absl::Status& status) {
  for (const auto& [id, candidate] : std::exchange(lobby_.candidates, {}))
    effects_.closes.push_back({candidate.stream, status});
}

uint32_t Server::OfferId() {
  return lobby_.OfferId(now_, members_, generation_ != 0 || context_.roster.epoch() > 0);
}

void Server::HandleResize(const wire::Resize& request, wire::ResizeAnswer& answer) {
  if (!knows_job() || phase_ == kEnding) return;
  // Every script has its gradient kept in its first step.
  const bool keeps_gradient = phase_ == kTraining && replica_->steps_done() > view_.steps() + 1 &&
                              replica_->open_step(0).keeps_gradient();
  CheckResize(request, job_, keeps_gradient, answer);
  if (answer.needs_restart() && !options_.checkpoints) {
    answer.set_needs_restart(false);
    answer.mutable_refusal()->append(", and this job has no --checkpoint_dir");
  }
  if (!answer.refusal().empty() || request.epoch() != context_.roster.epoch()) return;
  lobby_.Take(now_, request, members_, answer);
  SendChanges();
}

void Server::SendChanges() {
  wire::PserverMessage message;
  wire::Changes& changes = *message.mutable_changes() = lobby_.Describe(members_, TakesNewcomers());
  if (changes_sent_ == 0 && changes.ByteSizeLong() == 0) return;
  changes.set_number(++changes_sent_);
  Send(0, FrameOf(message));
}

void Server::Reform() {
  lobby_ = {};
  for (uint32_t trainer = 0; trainer < members_.size(); ++trainer) {
    members_[trainer].stream = 0;
    Dismiss(trainer, Member::kDismissed, "");
  }
  phase_ = kGathering;
  open_request_.reset();
  members_.Reform(context_.roster, now_);
  stragglers_ = StragglerDetector(members_.size(), now_);
  *job_.mutable_roster()->mutable_trainers() = context_.roster.trainers();
}

}  // namespace gradwire::pserver
