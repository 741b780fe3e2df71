#include "trainer/client/worker.h"

#include "common/base/fingerprint.h"
#include "common/base/invariant.h"
#include "common/job/commit.h"
#include "common/job/roster.h"
#include "common/plan/codec.h"
#include "trainer/client/geo/geo_store.h"
#include "trainer/client/local_store.h"
#include "trainer/client/posts.h"
#include "trainer/client/remote_store.h"

namespace gradwire {
namespace {

// A list in braces would copy it.
std::vector<wire::Commit> Only(wire::Commit commit) {
  std::vector<wire::Commit> commits;
  commits.push_back(std::move(commit));
  return commits;
}

}  // namespace

Worker::Worker(Setup setup, TimeSplit& split, Runtime& runtime)
    : setup_(std::move(setup)),
      split_(split),
      runtime_(runtime),
      last_step_(setup_.total_steps.value_or(UINT64_MAX)) {
  const JobOptions& options = setup_.options;
  CheckpointSource::Options source{
      .job = setup_.job, .last_step = last_step_, .say = std::bind_front(&Runtime::Log, &runtime)};
  if (!options.checkpoint_dir.empty()) source.own.emplace(runtime.disk(), options.checkpoint_dir);
  if (!options.continue_from.empty()) source.earlier.emplace(runtime.disk(), options.continue_from);
  setup_.contents.table_dir = options.table_dir;
  setup_.contents.checkpoints = std::make_shared<CheckpointSource>(std::move(source));
}

// The checkpointer's thread may be waiting in the store.
Worker::~Worker() { Abort(absl::CancelledError("it left without finishing")); }

const CheckpointFolder* Worker::folder() const { return setup_.contents.checkpoints->folder(); }

absl::Status Worker::Start() {
  SessionOptions& cluster = setup_.cluster;
  if (cluster.roster.trainers().empty())
    cluster.roster =
        FirstRoster(cluster.endpoints, cluster.trainers, setup_.options.replicas.value_or(1));
  GW_ASSIGN_OR_RETURN(cluster.route, ParseRoute(setup_.options.transport));
  cluster.slices = setup_.options.slices.value_or(0);
  GW_ASSIGN_OR_RETURN(store_, NewStore());
  cluster.replayable = replayable();
  cluster.rejoins = replayable() && !store_->has_local_state();
  GW_ASSIGN_OR_RETURN(view_, store_->Start());
  view_.set_slices(cluster.slices);
  checkpointer_ = std::make_unique<Checkpointer>(
      Checkpointer::Setup{runtime_, *store_, setup_.contents, view_, setup_.options, cluster});
  BeginView(view_);
  return checkpointer_->RestoreLocalState();
}

absl::StatusOr<std::unique_ptr<ParameterStore>> Worker::NewStore() {
  if (setup_.cluster.endpoints.empty())
    return NewLocalStore(setup_.contents, std::move(setup_.updater), runtime_.NewId());
  if (!plan().pservers(0).geo()) return NewRemoteStore(setup_.cluster, setup_.contents, runtime_);
  return NewGeoStore({setup_.options, setup_.cluster, setup_.contents, runtime_, split_,
                      std::move(setup_.updater), setup_.total_steps,
                      [this] { checkpointer_->Abandon(); }});
}

void Worker::BeginView(const wire::ClusterView& view) {
  const SessionOptions& cluster = setup_.cluster;
  policy_ = NewStepPolicy({setup_.options, view, cluster.rank().value_or(0),
                           cluster.endpoints.empty(), replayable(), store_->has_local_state()});
  slice_count_ = SliceCount(view);
  steps_ = view.steps();
  totals_.set_complete_steps(steps_);
  last_step_ = setup_.total_steps.value_or(UINT64_MAX);
  pauses_ = false;
  phase_ = kBetweenSteps;
}

absl::Status Worker::Resume() {
  GW_CHECK(pauses_ && phase_ != kCommitted);
  const TimeSplit::Scope scope(split_, TimeSplit::kWaiting, "resize", last_step_);
  GW_RETURN_IF_ERROR(checkpointer_->Settle(last_step_));
  GW_ASSIGN_OR_RETURN(const wire::ClusterView view, store_->Resume(last_step_));
  BeginView(view);
  return absl::OkStatus();
}

SessionOptions Worker::NextCluster() {
  if (store_) store_->FollowRedirect();
  return setup_.cluster;
}

absl::StatusOr<std::optional<Part>> Worker::NextPart() {
  GW_ASSIGN_OR_RETURN(const uint64_t index, policy_->TakePart(*store_));
  // In lockstep all trainers must learn of a stop at the same point, which is the end of a step.
  if (!lockstep()) NoteAgreedStop();
  const Part part = PartAt(index);
  return part.step <= last_step_ ? std::optional(part) : std::nullopt;
}

void Worker::NoteAgreedStop() {
  const std::optional<LastStep> last = store_->last_step();
  const uint64_t total = setup_.total_steps.value_or(UINT64_MAX);
  if (!last || last->step >= total) return;
  pauses_ = last->pauses;
  last_step_ = last->step;
}

absl::Status Worker::AgreeOnEnd(bool ends) {
  GW_CHECK(lockstep() && phase_ == kBetweenSteps);
  wire::PostKey key;
  key.set_step(steps_);
  key.set_task(Fingerprint("whether the job ends"));
  if (!leads()) {
    const TimeSplit::Scope scope(split_, TimeSplit::kOutside, "verdict", steps_);
    GW_ASSIGN_OR_RETURN(const std::string verdict, AwaitPost(*store_, key));
    ends = verdict == "yes";
  } else if (roster().trainers_size() > 1) {
    GW_RETURN_IF_ERROR(Post(*store_, key, ends ? "yes" : "no"));
  }
  has_ended_early_ = ends;
  if (ends) last_step_ = steps_;
  return absl::OkStatus();
}

absl::StatusOr<bool> Worker::BeginStep(const Part& part) {
  part_ = part;
  if (lockstep()) return true;
  // No part passes a checkpoint, so that the checkpoint has whole steps.
  const std::optional<uint64_t> checkpoint = checkpointer_->DueAt(part.step - 1);
  const uint64_t needed = std::max(policy_->StepsNeededFor(part.step), checkpoint.value_or(0));
  if (totals_.complete_steps() < needed) GW_RETURN_IF_ERROR(Refresh(needed));
  if (totals_.complete_steps() < needed) {
    policy_->GiveBack();
    return false;
  }
  GW_RETURN_IF_ERROR(MarkCheckpoint(checkpoint));
  return true;
}

absl::Status Worker::Commit(wire::Commit commit) { return CommitShares(Only(std::move(commit))); }

absl::Status Worker::CommitShares(std::vector<wire::Commit> commits) {
  policy_->Label(part_, counts(), commits[0]);
  if (Works(commits[0])) commits[0].set_busy_seconds(split_.TakeBusySeconds());
  return Send(std::move(commits));
}

absl::Status Worker::Send(wire::Commit commit) { return Send(Only(std::move(commit))); }

// The first commit speaks for the trainer.
absl::Status Worker::Send(std::vector<wire::Commit> commits) {
  wire::Commit& commit = commits[0];
  GW_CHECK(phase_ == kBetweenSteps || phase_ == kDrained);
  if (!setup_.takes_checkpoints && !commit.continues() && !commit.meeting())
    GW_RETURN_IF_ERROR(TakeCheckpoint());
  if (listener_.before_commit) GW_RETURN_IF_ERROR(listener_.before_commit());
  commit.set_stop_requested(checkpointer_->enabled() && setup_.wants_to_stop &&
                            setup_.wants_to_stop());
  GW_ASSIGN_OR_RETURN(const bool is_time, checkpointer_->IsTime());
  commit.set_checkpoint_requested(is_time && !checkpoint_due_);
  commit.set_leaving(setup_.wants_to_leave && setup_.wants_to_leave());
  phase_ = kCommitted;
  commit_ = commit;
  committed_step_ = lockstep() ? steps_ + !commit.continues() : part_.step;
  store_->Commit(std::move(commits));
  return absl::OkStatus();
}

void Worker::BeginWaiting() {
  const TimeSplit::Phase wait = Works(commit_) ? TimeSplit::kCommunication : TimeSplit::kWaiting;
  if (!waiting_) waiting_.emplace(split_, wait, split_.NameOfWait(wait), committed_step_);
}

bool Worker::StepEndsWithin(absl::Duration patience) {
  if (phase_ != kCommitted) return true;
  BeginWaiting();
  return store_->StepEndsWithin(patience);
}

absl::Status Worker::EndStep() {
  if (phase_ != kCommitted) return absl::OkStatus();
  phase_ = kBetweenSteps;
  BeginWaiting();
  absl::StatusOr<wire::StepTotals> totals = store_->AwaitStep(listener_.on_block);
  waiting_.reset();
  GW_ASSIGN_OR_RETURN(totals_, std::move(totals));
  steps_ = policy_->StepsAfter(counts(), commit_, totals_);
  if (AddsStep(commit_) && !totals_.postponed()) split_.EndStep(totals_.busy_seconds());
  if (lockstep()) NoteAgreedStop();
  if (listener_.on_totals) GW_RETURN_IF_ERROR(listener_.on_totals(totals_));
  if (TrainersHaveSaved()) GW_RETURN_IF_ERROR(checkpointer_->Publish());
  // A checkpoint that a script has put off is of the steps that are done when it is taken.
  if (lockstep() && checkpointer_->DueAt(steps_)) GW_RETURN_IF_ERROR(MarkCheckpoint(steps_));
  // Mode geo takes back the steps in which nobody has worked.
  if (lockstep() && checkpoint_due_ > steps_) checkpoint_due_.reset();
  return pauses_ && !replayable() ? Resume() : absl::OkStatus();
}

// A trainer saves before its first commit that works after the checkpoint's step, or when it
// finishes.
bool Worker::TrainersHaveSaved() const {
  return lockstep() ? !totals_.postponed() : totals_.complete_steps() > checkpointer_->taken();
}

absl::Status Worker::MarkCheckpoint(std::optional<uint64_t> steps) {
  checkpoint_due_ = steps;
  // In a sync job only the next round tells that the others have saved their local states.
  const bool awaits_round = merges_gradients() && store_->has_local_state();
  if (!replayable() || awaits_round || !steps) return absl::OkStatus();
  GW_RETURN_IF_ERROR(TakeCheckpoint());
  return checkpointer_->Publish();
}

absl::Status Worker::TakeCheckpoint() {
  const std::optional<uint64_t> steps = std::exchange(checkpoint_due_, std::nullopt);
  if (!steps) return absl::OkStatus();
  const TimeSplit::Scope scope(split_, TimeSplit::kWaiting, "checkpoint", *steps);
  if (!totals_.postponed()) GW_RETURN_IF_ERROR(store_->Meet());
  GW_RETURN_IF_ERROR(checkpointer_->Take(*steps));
  GW_RETURN_IF_ERROR(checkpointer_->SaveLocalState(*steps));
  return store_->Meet();
}

absl::Status Worker::Refresh(uint64_t complete_steps) {
  wire::Commit commit;
  commit.set_refresh(complete_steps);
  GW_RETURN_IF_ERROR(Send(std::move(commit)));
  return EndStep();
}

absl::StatusOr<bool> Worker::SitOut(wire::Activity activity, const std::string& note) {
  if (phase_ == kDrained) return false;
  bool goes_on = false;
  if (std::optional<wire::Commit> commit = policy_->IdleCommit(activity, counts())) {
    commit->set_note(note);
    GW_RETURN_IF_ERROR(Send(*std::move(commit)));
    GW_RETURN_IF_ERROR(EndStep());
    goes_on = policy_->GoesOn(activity, counts(), totals_);
  } else {
    // With nobody to wait for, the round is this trainer's alone.
    totals_.clear_postponed();
    totals_.clear_gradient_norm();
    totals_.clear_notes();
    if (!note.empty()) totals_.add_notes(note);
  }
  if (goes_on) policy_->GiveBack();
  if (!goes_on && activity == wire::ACTIVITY_FINISHED) phase_ = kDrained;
  return goes_on;
}

absl::Status Worker::FetchExactWeights() {
  for (const v1::Block& block : plan().trainer().blocks()) {
    if (BlockCodec::ForWeights(plan().pservers(0), block).is_exact()) continue;
    float* values = setup_.contents.tensors[block.tensor()] + block.offset();
    GW_RETURN_IF_ERROR(state().ReadBlock(block, 0, values).status());
    if (listener_.on_block) listener_.on_block(block);
  }
  return absl::OkStatus();
}

absl::Status Worker::Conclude() {
  if (auto commit = policy_->LastCommit(); commit && checkpointer_->enabled()) {
    GW_RETURN_IF_ERROR(store_->Meet());
    GW_RETURN_IF_ERROR(checkpointer_->SaveLocalState(steps_));
    GW_RETURN_IF_ERROR(Send(*std::move(commit)));
    GW_RETURN_IF_ERROR(EndStep());
  }
  phase_ = kDrained;
  checkpoint_due_.reset();
  return checkpointer_->Conclude(lockstep() ? steps_ : std::min<uint64_t>(steps_, last_step_));
}

absl::Status Worker::Finish() {
  phase_ = kOver;
  return store_->Finish();
}

void Worker::Abort(const absl::Status& cause) {
  phase_ = kOver;
  if (store_) store_->Abort(cause);
}

absl::Status Worker::CheckInvariants() const {
  if (phase_ == kNew || phase_ == kOver) return absl::OkStatus();
  GW_INVARIANT(steps_ >= view_.steps() && (!lockstep() || steps_ <= last_step_));
  // A checkpoint is of steps that are complete, and is taken before the next step.
  GW_INVARIANT(checkpoint_due_.value_or(0) <= totals_.complete_steps());
  GW_INVARIANT(phase_ != kCommitted || !checkpoint_due_ || setup_.takes_checkpoints ||
               commit_.continues() || commit_.meeting());
  GW_INVARIANT(phase_ != kCommitted || !Works(commit_) ||
               totals_.complete_steps() >= policy_->StepsNeededFor(part_.step));
  return absl::OkStatus();
}

}  // namespace gradwire
