#include "trainer/client/worker.h"

#include "common/base/invariant.h"
#include "common/job/cluster_view.h"
#include "common/job/commit.h"
#include "common/plan/codec.h"
#include "trainer/client/local_store.h"
#include "trainer/client/remote_store.h"

namespace gradwire {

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
  setup_.contents.checkpoints = std::make_shared<CheckpointSource>(std::move(source));
}

// The checkpointer's thread may be waiting in the store.
Worker::~Worker() { Abort(absl::CancelledError("it left without finishing")); }

const CheckpointFolder* Worker::folder() const { return setup_.contents.checkpoints->folder(); }

absl::Status Worker::Start() {
  SessionOptions& cluster = setup_.cluster;
  const bool local = cluster.endpoints.empty();
  if (cluster.placement.replicas().empty())
    cluster.placement =
        DefaultPlacement(cluster.endpoints.size(), setup_.options.replicas.value_or(1));
  GW_ASSIGN_OR_RETURN(cluster.route, ParseRoute(setup_.options.transport));
  cluster.instance = runtime_.NewId();
  cluster.rejoins = replayable();
  store_ = local ? NewLocalStore(setup_.contents, std::move(setup_.updater), cluster.instance)
                 : NewRemoteStore(cluster, setup_.contents, runtime_);
  GW_ASSIGN_OR_RETURN(view_, store_->Start());
  policy_ = NewStepPolicy({setup_.options, view_, cluster.trainer, local, replayable()});
  checkpointer_ = std::make_unique<Checkpointer>(Checkpointer::Setup{
      runtime_, *store_, setup_.contents, view_, setup_.options, cluster.trainer});
  steps_ = view_.steps();
  totals_.set_complete_steps(steps_);
  phase_ = kBetweenSteps;
  return absl::OkStatus();
}

absl::StatusOr<std::optional<Part>> Worker::NextPart() {
  GW_ASSIGN_OR_RETURN(const uint64_t index, policy_->TakePart(*store_));
  // In lockstep all trainers must learn of a stop at the same point, which is the end of a step.
  if (!lockstep()) NoteAgreedStop();
  const Part part = PartAt(index);
  return part.step <= last_step_ ? std::optional(part) : std::nullopt;
}

void Worker::NoteAgreedStop() {
  if (const std::optional<uint64_t> step = store_->stop_after())
    last_step_ = std::min(*step, setup_.total_steps.value_or(UINT64_MAX));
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

absl::Status Worker::Commit(wire::Commit commit) {
  policy_->Label(part_, counts(), commit);
  if (Works(commit)) commit.set_busy_seconds(split_.TakeBusySeconds());
  return Send(std::move(commit));
}

absl::Status Worker::Send(wire::Commit commit) {
  GW_CHECK(phase_ == kBetweenSteps || phase_ == kDrained);
  if (!setup_.takes_checkpoints && !commit.continues()) GW_RETURN_IF_ERROR(TakeCheckpoint());
  if (listener_.before_commit) GW_RETURN_IF_ERROR(listener_.before_commit());
  commit.set_stop_requested(checkpointer_->enabled() && setup_.wants_to_stop &&
                            setup_.wants_to_stop());
  phase_ = kCommitted;
  commit_ = commit;
  committed_step_ = lockstep() ? steps_ + !commit.continues() : part_.step;
  store_->Commit(std::move(commit));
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
  if (lockstep() && checkpointer_->enabled()) NoteAgreedStop();
  if (listener_.on_totals) GW_RETURN_IF_ERROR(listener_.on_totals(totals_));
  if (ScriptsHaveSaved()) GW_RETURN_IF_ERROR(checkpointer_->Publish());
  // A checkpoint that a script has put off is of the steps that are done when it is taken.
  return lockstep() && checkpointer_->DueAt(steps_) ? MarkCheckpoint(steps_) : absl::OkStatus();
}

// A script saves before its first commit that works after the checkpoint's step, or when it
// finishes.
bool Worker::ScriptsHaveSaved() const {
  return lockstep() ? !totals_.postponed() : totals_.complete_steps() > checkpointer_->taken();
}

absl::Status Worker::MarkCheckpoint(std::optional<uint64_t> steps) {
  checkpoint_due_ = steps;
  if (!replayable() || !steps) return absl::OkStatus();
  GW_RETURN_IF_ERROR(TakeCheckpoint());
  return checkpointer_->Publish();
}

absl::Status Worker::TakeCheckpoint() {
  const std::optional<uint64_t> steps = std::exchange(checkpoint_due_, std::nullopt);
  if (!steps) return absl::OkStatus();
  const TimeSplit::Scope scope(split_, TimeSplit::kWaiting, "checkpoint", *steps);
  return checkpointer_->Take(*steps);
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
    if (BlockCodec(plan().pservers(0), block).is_exact()) continue;
    float* values = setup_.contents.tensors[block.tensor()] + block.offset();
    GW_RETURN_IF_ERROR(state().ReadBlock(block, 0, values).status());
    if (listener_.on_block) listener_.on_block(block);
  }
  return absl::OkStatus();
}

absl::Status Worker::Conclude() {
  // Scripts save their state after their last step, so trainer 0 waits for one more commit of each.
  auto commit = policy_->IdleCommit(wire::ACTIVITY_FINISHED, counts());
  if (commit && lockstep() && checkpointer_->enabled()) {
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
               commit_.continues());
  GW_INVARIANT(phase_ != kCommitted || !Works(commit_) ||
               totals_.complete_steps() >= policy_->StepsNeededFor(part_.step));
  return absl::OkStatus();
}

}  // namespace gradwire
