// The part of a Session that serves resizes: the pause, the next roster, and a move that fails.

#include "common/base/outcome.h"
#include "trainer/client/session.h"

namespace gradwire {

void Session::Pause(const SessionOptions::Paused& state) {
  // The job may have come to its end without this trainer.
  if (phase_ == kLate) return;
  GW_CHECK(idle());
  phase_ = kPausing;
  paused_.set_generation(state.generation);
  paused_.set_version(state.version);
  paused_.set_steps(state.steps);
  for (uint32_t i = 0; i < links_.size(); ++i) {
    if (links_[i].state == Link::kInView) SendLastStep(i);
  }
}

absl::Status Session::HandleRedirect(const wire::Redirect& redirect) {
  if (job_is_done()) return absl::OkStatus();
  GW_RETURN_IF_ERROR(ValidateRoster(redirect.roster()));
  const bool is_newer = IsNewer(redirect.roster(), options_.roster);
  // A roster that is no newer may give this trainer an id, or correct its flags.
  if (!is_newer && options_.redirected &&
      (options_.trainer != kNoTrainerId || !redirect.has_trainer()))
    return absl::OkStatus();
  // New streams would take longer than a small step does.
  for (uint32_t i = 0; is_newer && i < links_.size(); ++i) {
    if (!links_[i].connected() || (phase_ != kPausing && phase_ != kAwaitingView)) continue;
    links_.Park(i);
    links_[i].state = Link::kClosed;
  }
  redirect_ = redirect;
  Abort(StatusWith(Outcome::kViewEnded, "a change of the job's trainers or pservers"));
  return absl::OkStatus();
}

bool Session::CanGoOnIn(const wire::ClusterView& view) {
  const std::optional<SessionOptions::Paused>& paused = options_.paused;
  if (!paused || (view.generation() == paused->generation &&
                  view.version() - paused->version <= paused->was_interrupted)) {
    return true;
  }
  Abort(StatusWith(Outcome::kViewEnded, "a process that was lost during a resize"));
  return false;
}

wire::Changes Session::WishedChanges() const {
  std::vector<ReplicaChanges> replicas;
  for (const Link& link : links_) replicas.push_back({&link.attachment.changes, link.in_sync});
  return MergeChanges(replicas);
}

void Session::ReviewChanges() {
  const auto is_due = [this](const Link& link) {
    const wire::Changes& changes = link.attachment.changes;
    return !changes.lost().empty() || (phase_ == kPausing && link.in_sync && changes.all_paused());
  };
  if (next_roster_ || std::ranges::none_of(links_, is_due)) return;
  const wire::Changes changes = WishedChanges();
  for (uint32_t i = 0; i < links_.size(); ++i) {
    if (!links_[i].in_sync) paused_.add_out_of_sync(i);
  }
  next_roster_ = phase_ == kPausing && changes.all_paused()
                     ? RosterAfterPause(author(), changes, paused_)
                     : RosterWithoutLost(author(), changes);
  // The pservers send every trainer on with it, this one included.
  for (uint32_t i = 0; i < links_.size(); ++i) SendNextRoster(i);
}

void Session::SendNextRoster(uint32_t index) {
  if (!next_roster_ || !links_[index].connected() || links_[index].state == Link::kJoining) return;
  wire::TrainerMessage message;
  *message.mutable_roster() = *next_roster_;
  links_.Send(index, message);
}

void Session::ReviewMove() {
  const absl::Duration patience = options_.timeout / 2;
  if (links_.now() - started_at_ <= patience) return;
  for (uint32_t i = 0; i < links_.size(); ++i) {
    if (links_[i].in_sync && links_.now() - links_[i].last_heard > patience)
      return UndoMove(links_.Name(i) + " does not answer");
  }
  if (phase_ == kAwaitingView) UndoMove("not every trainer has reached every pserver");
}

// No stream may be left to send this trainer on, so it does not wait for that.
void Session::UndoMove(const std::string& why) {
  effects_.notes.push_back(absl::StrCat("warning: the job keeps its pservers; ", why));
  wire::TrainerMessage message;
  *message.mutable_roster() = RosterBeforeMove(author(), why);
  *redirect_.emplace().mutable_roster() = message.roster();
  for (uint32_t i = 0; i < links_.size(); ++i) {
    if (!links_[i].connected() || links_[i].state == Link::kJoining) continue;
    links_.SendAndClose(i, message);
    links_[i].state = Link::kClosed;
  }
  Abort(StatusWith(Outcome::kViewEnded, "a change of pservers that was undone"));
}

}  // namespace gradwire
