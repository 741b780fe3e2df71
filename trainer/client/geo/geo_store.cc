#include "trainer/client/geo/geo_store.h"

#include <algorithm>

#include "common/job/commit.h"
#include "common/job/geo_schedule.h"
#include "common/optimizer/hyperparameters.h"
#include "trainer/client/geo/exchanger.h"
#include "trainer/client/geo/own_model.h"

namespace gradwire {
namespace {

// The pservers' only optimizer is the outer one.
void UseOuterOptimizer(const v1::Hyperparameters& outer, v1::Plan& plan) {
  v1::TrainerProgram& trainer = *plan.mutable_trainer();
  for (v1::TensorSpec& tensor : *trainer.mutable_tensors()) tensor.set_group(0);
  for (v1::TableSpec& table : *trainer.mutable_tables()) {
    table.set_group(0);
    table.set_states(StatesOf(outer.groups(0)));
    table.set_row_states(0);
  }
  for (v1::PserverProgram& partition : *plan.mutable_pservers()) {
    *partition.mutable_tensors() = trainer.tensors();
    *partition.mutable_tables() = trainer.tables();
  }
}

class GeoStore : public ParameterStore {
 public:
  GeoStore(const GeoSetup& setup, std::unique_ptr<OwnModel> model)
      : split_(setup.split),
        total_steps_(setup.total_steps),
        outer_(OuterHyperparameters(setup.options)),
        model_(std::move(model)),
        remote_(NewRemoteStore(setup.cluster, setup.contents, setup.runtime)),
        exchanger_(*remote_, setup.cluster, setup.before_rejoin) {}
  // The session may be reading an offer.
  ~GeoStore() override { remote_.reset(); }

  const v1::Plan& plan() const override { return model_->plan(); }

  absl::StatusOr<wire::ClusterView> Start() override {
    GW_ASSIGN_OR_RETURN(wire::ClusterView view, remote_->Start());
    exchanger_.BeginView(view);
    steps_ = steps_worked_ = view.steps();
    return view;
  }

  absl::StatusOr<wire::ClusterView> Resume(uint64_t steps) override {
    std::optional<wire::ClusterView> view = exchanger_.rejoined_view();
    if (agreed_in_ == exchanger_.rejoins()) {
      GW_ASSIGN_OR_RETURN(view, remote_->Resume(steps));
      heard_last_step_.reset();
    }
    exchanger_.BeginView(view.value());
    last_step_.reset();
    view->set_steps(steps);
    return *std::move(view);
  }

  absl::Status AwaitTrouble(absl::Duration patience) override {
    return remote_->AwaitTrouble(patience);
  }
  void FollowRedirect() override { remote_->FollowRedirect(); }
  absl::Status Finish() override {
    return exchanger_.Retry([this] { return remote_->Finish(); });
  }
  void Abort(const absl::Status& cause) override { remote_->Abort(cause); }

  void Push(uint32_t, uint32_t tensor, const float* gradient, size_t) override {
    model_->local().Push(tensor, gradient);
  }
  void PushRows(uint32_t, std::vector<Rows> gradients) override {
    model_->local().PushRows(std::move(gradients));
  }
  void Commit(std::vector<wire::Commit> commits) override { commit_ = std::move(commits.at(0)); }
  std::optional<LastStep> last_step() override { return last_step_; }
  uint64_t requested_checkpoint() override { return requested_checkpoint_; }

  absl::StatusOr<wire::StepTotals> AwaitStep(const OnBlock& on_block) override {
    GW_ASSIGN_OR_RETURN(wire::StepTotals totals, UpdateOwnModel());
    GW_RETURN_IF_ERROR(exchanger_.CheckForTrouble());
    GW_RETURN_IF_ERROR(commit_.meeting() ? ExchangeNothing(commit_.activity()) : AdvanceOneStep());
    if (idle_totals_) {
      // The steps since the last in which anybody worked are taken back.
      steps_ = steps_worked_ = idle_totals_->complete_steps();
      requested_checkpoint_ = std::min(requested_checkpoint_, steps_);
      totals.set_activity(idle_totals_->activity());
      totals.clear_postponed();
    }
    if (idle_totals_ || (AddsStep(commit_) && steps_ == total_steps_))
      GW_RETURN_IF_ERROR(ExchangeEverything());
    totals.set_complete_steps(steps_);
    totals.mutable_reports()->Swap(&merged_reports_);
    for (const v1::Block* block : model_->local().TakeChanged()) {
      if (on_block) on_block(*block);
    }
    return totals;
  }

  absl::Status ReadRows(absl::Span<const RowQuery> queries, bool training) override {
    return model_->local().ReadRows(queries, training);
  }
  absl::Status PrefetchRows(absl::Span<const RowQuery>) override { return absl::OkStatus(); }

  absl::StatusOr<std::vector<Response>> Send(std::vector<Request> requests) override {
    Request& request = requests.at(0);
    // This one comes from the checkpoint's thread, which may not join a view.
    if (request.body.has_await_written()) return remote_->Send(std::move(requests));
    if (request.body.has_snapshot()) return SendToPservers(requests);
    // The optimizer's state of some rows must not remove the others from this copy alone.
    if (request.body.write_state().has_rows())
      request.body.mutable_write_state()->mutable_rows()->set_changes(true);
    const v1::StatePage& written = request.body.write_state();
    if (written.rows().weights())
      return Refused("in mode geo a table takes its rows only before the job begins");
    GW_ASSIGN_OR_RETURN(Response response, model_->local().Answer(request));
    // Weights that are loaded are no drift, which the outer optimizer would scale.
    if (written.has_tensor() && written.tensor().plane() == 0 && !merge_at_ && model_->IsMerged()) {
      GW_RETURN_IF_ERROR(model_->SetBase(written.tensor(), request.payload));
      const Blocks& blocks = remote_->plan().trainer().blocks();
      request.partition = blocks[*LocatePage(blocks, written.tensor(), &request.payload)].pserver();
      return SendToPservers(requests);
    }
    return std::vector{std::move(response)};
  }

  bool has_local_state() const override { return true; }

  absl::StatusOr<PageSource> LocalState() override {
    GW_CHECK(!exchanger_.is_open());
    GW_ASSIGN_OR_RETURN(PageSource errors, remote_->LocalState());
    GW_ASSIGN_OR_RETURN(PageSource own, model_->Save(merge_at_ ? std::optional(*merge_at_ - steps_)
                                                               : std::nullopt));
    return Chain(std::move(errors), std::move(own));
  }

  absl::Status RestoreLocalState(const PageSource& pages) override {
    GW_RETURN_IF_ERROR(model_->AdoptSharedWeights());
    if (pages) {
      GW_ASSIGN_OR_RETURN(const OwnModel::Restored restored, model_->Restore(pages));
      if (restored.steps_until_merge) merge_at_ = steps_ + *restored.steps_until_merge;
      GW_RETURN_IF_ERROR(remote_->RestoreLocalState(PagesOf(restored.errors)));
    } else {
      GW_ASSIGN_OR_RETURN(std::vector<OwnedRows> rows, exchanger_.ReadTables());
      model_->Receive(std::move(rows));
      GW_RETURN_IF_ERROR(model_->Merge());
    }
    // The checkpoint may be of a longer job, which had not merged its steps there.
    if (steps_ == total_steps_) GW_RETURN_IF_ERROR(ExchangeEverything());
    model_->local().TakeChanged();
    return absl::OkStatus();
  }

  absl::Status Meet() override { return ExchangeNothing(wire::ACTIVITY_WORKING); }

 private:
  const GeoSchedule& schedule() const { return model_->schedule(); }

  absl::StatusOr<std::vector<Response>> SendToPservers(const std::vector<Request>& requests) {
    absl::StatusOr<std::vector<Response>> responses;
    GW_RETURN_IF_ERROR(
        exchanger_.Retry([&] { return (responses = remote_->Send(requests)).status(); }));
    return responses;
  }

  absl::StatusOr<wire::StepTotals> UpdateOwnModel() {
    const TimeSplit::Scope scope(split_, TimeSplit::kCompute, "update", steps_ + 1);
    if (Works(commit_)) steps_worked_ = steps_ + 1;
    if (Works(commit_) && commit_.samples() > 0) {
      wire::StepReport& report = *own_reports_.Add();
      report.set_step(steps_worked_);
      report.set_loss_sum(commit_.loss_sum());
      report.set_samples(commit_.samples());
    }
    return model_->Update(commit_, steps_ + 1);
  }

  // Counts a step, and does what the schedule says after it.
  absl::Status AdvanceOneStep() {
    const std::optional<uint32_t> turn = schedule().TurnAfter(++steps_);
    if (merge_at_ && (turn || *merge_at_ <= steps_)) GW_RETURN_IF_ERROR(Merge());
    if (turn && !idle_totals_) {
      GW_RETURN_IF_ERROR(BeginExchange(turn, commit_.activity()));
      merge_at_ = steps_ + schedule().delay();
      if (*merge_at_ == steps_) GW_RETURN_IF_ERROR(Merge());
    }
    // The job stops only after a step in which somebody has worked.
    if (heard_last_step_) GW_RETURN_IF_ERROR(ExchangeNothing(commit_.activity()));
    agreed_in_ = heard_last_step_ ? std::optional(exchanger_.rejoins()) : std::nullopt;
    // After a view that it has joined by itself, this trainer pauses alone, to take up its slices.
    if (!idle_totals_ && (heard_last_step_ || exchanger_.rejoined_view()))
      last_step_ = {steps_, !heard_last_step_ || heard_last_step_->pauses};
    return absl::OkStatus();
  }

  // Waits for all trainers, unless the open exchange shows that nobody works.
  absl::Status ExchangeNothing(wire::Activity activity) {
    GW_RETURN_IF_ERROR(AwaitExchange());
    if (idle_totals_) return absl::OkStatus();
    GW_RETURN_IF_ERROR(BeginExchange(std::nullopt, activity));
    return AwaitExchange();
  }

  // Goes on in the schedule's order. An empty step may have begun the first of these exchanges
  // already, depending on the checkpoints, and the order of a table's updates must not depend on
  // it.
  absl::Status ExchangeEverything() {
    GW_RETURN_IF_ERROR(Merge());
    const uint32_t count = schedule().fragments();
    for (uint32_t i = 0; i < count; ++i) {
      const uint32_t fragment = (schedule().NextTurn(steps_) + i) % count;
      GW_RETURN_IF_ERROR(BeginExchange(fragment, commit_.activity()));
      GW_RETURN_IF_ERROR(Merge());
    }
    idle_totals_.reset();
    return absl::OkStatus();
  }

  absl::Status BeginExchange(std::optional<uint32_t> fragment, wire::Activity activity) {
    Exchanger::Offer offer;
    if (fragment) {
      GW_ASSIGN_OR_RETURN(offer, model_->Take(*fragment));
      offer.commit.set_checkpoint_requested(commit_.checkpoint_requested());
    }
    wire::Commit& commit = offer.commit;
    commit.set_agenda(absl::StrCat(steps_, " ", fragment ? absl::StrCat(*fragment) : ""));
    *commit.mutable_hyperparameters() = outer_;
    commit.set_busy_seconds(commit_.busy_seconds());
    commit.set_stop_requested(commit_.stop_requested());
    commit.set_leaving(commit_.leaving());
    commit.mutable_exchange()->set_steps(steps_worked_);
    commit.mutable_exchange()->set_activity(activity);
    commit.mutable_exchange()->mutable_reports()->Swap(&own_reports_);
    return exchanger_.Begin(std::move(offer));
  }

  // All trainers wait for an exchange after the same step, so they act alike on what it brings.
  absl::Status AwaitExchange() {
    if (!exchanger_.is_open()) return absl::OkStatus();
    GW_ASSIGN_OR_RETURN(Exchanger::Answer answer, exchanger_.Await());
    model_->Receive(std::move(answer.rows));
    merged_reports_.MergeFrom(answer.totals.reports());
    if (answer.totals.activity() != wire::ACTIVITY_WORKING) idle_totals_ = answer.totals;
    heard_last_step_ = remote_->last_step();
    if (const uint64_t step = remote_->requested_checkpoint(); step > heard_checkpoint_) {
      heard_checkpoint_ = step;
      requested_checkpoint_ = steps_;
      commit_.clear_checkpoint_requested();
    }
    return absl::OkStatus();
  }

  absl::Status Merge() {
    GW_RETURN_IF_ERROR(AwaitExchange());
    merge_at_.reset();
    return model_->Merge();
  }

  TimeSplit& split_;
  const std::optional<uint64_t> total_steps_;
  const v1::Hyperparameters outer_;
  const std::unique_ptr<OwnModel> model_;
  std::unique_ptr<RemoteStore> remote_;
  Exchanger exchanger_;

  // The program's last commit.
  wire::Commit commit_;
  // The job's steps with the empty ones, and the last in which this trainer has worked.
  uint64_t steps_ = 0;
  uint64_t steps_worked_ = 0;
  // The step after which the last exchange is to be merged, until it has been.
  std::optional<uint64_t> merge_at_;
  // The totals of an exchange in which nobody worked, until everything has been exchanged.
  std::optional<wire::StepTotals> idle_totals_;
  // The steps' losses: this trainer's that it has yet to send, and the job's that have come.
  google::protobuf::RepeatedPtrField<wire::StepReport> own_reports_;
  google::protobuf::RepeatedPtrField<wire::StepReport> merged_reports_;
  // A stop and a checkpoint, at the steps where their exchange began and where the trainers act.
  std::optional<LastStep> heard_last_step_;
  std::optional<LastStep> last_step_;
  uint64_t heard_checkpoint_ = 0;
  uint64_t requested_checkpoint_ = 0;
  // If all trainers have that last step: the view in which they agreed, by Exchanger::rejoins. A
  // pause holds only for that view.
  std::optional<uint64_t> agreed_in_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<ParameterStore>> NewGeoStore(GeoSetup setup) {
  StoreContents& contents = setup.contents;
  GW_ASSIGN_OR_RETURN(std::unique_ptr<OwnModel> model,
                      OwnModel::Create(contents, GeoSchedule(setup.options),
                                       std::move(setup.updater), setup.cluster.trainer));
  UseOuterOptimizer(OuterHyperparameters(setup.options), contents.plan);
  for (const v1::Block& block : contents.plan.trainer().blocks())
    contents.tensors[block.tensor()] = model->shared(block.tensor());
  return std::make_unique<GeoStore>(setup, std::move(model));
}

}  // namespace gradwire
