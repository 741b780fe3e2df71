#include "trainer/api/client_core.h"

#include <algorithm>
#include <cmath>
#include <set>

#include "common/base/environment.h"
#include "common/base/machine.h"
#include "common/base/report.h"
#include "common/job/job_spec.h"
#include "common/job/roles.h"
#include "common/optimizer/hyperparameters.h"
#include "common/plan/limits.h"
#include "common/plan/settings.h"
#include "common/plan/transpiler.h"
#include "common/rows/pooling.h"
#include "common/rows/table_spec.h"
#include "common/transport/endpoint.h"
#include "trainer/client/local_store.h"
#include "trainer/client/remote_store.h"
#include "trainer/client/whole_state.h"

namespace gradwire {
namespace {

v1::Setting KindsOf(const v1::Hyperparameters& hyperparameters) {
  std::set<std::string> kinds;
  for (const v1::Optimizer& group : hyperparameters.groups()) {
    kinds.insert(v1::Optimizer::descriptor()->FindFieldByNumber(group.kind_case())->name());
  }
  return MakeSetting("the optimizer", absl::StrJoin(kinds, " and "));
}

absl::Status Validate(const ClientCore::Cluster& cluster) {
  if (cluster.trainers < 1 || cluster.trainers > kMaxTrainers || cluster.trainer < 0 ||
      cluster.trainer >= cluster.trainers) {
    return Invalid("there cannot be a trainer ", cluster.trainer, " of ", cluster.trainers);
  }
  GW_RETURN_IF_ERROR(CheckTimeoutFlag(cluster.timeout));
  if (!cluster.endpoints.empty()) return CheckEndpointsFlag(cluster.endpoints);
  if (cluster.trainers == 1) return absl::OkStatus();
  return Invalid("trainer ", cluster.trainer, " of ", cluster.trainers, " needs endpoints, or ",
                 env::kEndpoints);
}

absl::StatusOr<v1::Plan> PlanOf(TranspileOptions transpile, const ClientModel& model,
                                const ClientCore::Details& details) {
  GW_RETURN_IF_ERROR(ValidateHyperparameters(model.hyperparameters));
  const auto check_group = [&](const std::string& name, uint32_t group) {
    if (group < uint32_t(model.hyperparameters.groups_size())) return absl::OkStatus();
    return Invalid("there is no optimizer ", group, " for ", Printable(name));
  };
  v1::Program program;
  for (const ClientModel::Tensor& tensor : model.tensors) {
    GW_RETURN_IF_ERROR(check_group(tensor.name, tensor.group));
    v1::Parameter& parameter = *program.add_parameters();
    parameter.set_name(tensor.name);
    parameter.add_shape(tensor.values.size());
    transpile.parameter_groups.push_back(tensor.group);
  }
  for (const auto& [table, group] : model.tables) {
    GW_RETURN_IF_ERROR(check_group(table.name(), group));
    *program.add_tables() = table;
    transpile.table_optimizers.push_back({group, StatesOf(model.hyperparameters.groups(group))});
  }
  GW_ASSIGN_OR_RETURN(v1::Plan plan, Transpile(program, transpile));
  for (const v1::TableSpec& spec : plan.trainer().tables()) {
    GW_RETURN_IF_ERROR(Annotate(ValidateTableSpec(spec), "table " + Printable(spec.name())));
  }
  const auto describe = [&](auto& tensors) {
    for (size_t i = 0; i < details.tensors.size(); ++i) {
      tensors[i].clear_shape();
      tensors[i].MergeFrom(details.tensors[i]);
    }
  };
  describe(*plan.mutable_trainer()->mutable_tensors());
  for (v1::PserverProgram& shard : *plan.mutable_pservers()) describe(*shard.mutable_tensors());
  return plan;
}

}  // namespace

absl::StatusOr<ClientCore::Cluster> ClientCore::Cluster::FromEnvironment() {
  JobPosition position;
  GW_RETURN_IF_ERROR(position.ResolveTrainer());
  Cluster cluster{.endpoints = position.endpoints.value_or(std::vector<std::string>()),
                  .trainer = position.trainer_id.value_or(0),
                  .trainers = position.trainers.value_or(1),
                  .timeout = position.timeout.value_or(kDefaultTimeout)};
  GW_RETURN_IF_ERROR(ReadAccessVariables(cluster.access));
  return cluster;
}

ClientCore::ClientCore(const Cluster& cluster, const JobOptions& options, ClientModel model,
                       v1::Plan plan, TraceFile trace)
    : model_(std::move(model)),
      options_(options),
      contents_{std::move(plan)},
      local_(cluster.endpoints.empty()),
      first_(cluster.trainer == 0),
      staleness_(options.mode == "ssp" ? options.staleness.value_or(kDefaultStaleness)
                                       : UINT64_MAX),
      trace_(std::move(trace)),
      split_(trace_.tracer().get(), local_),
      pushed_(model_.tensors.size()),
      changed_(model_.tensors.size()),
      tables_(model_.tables.size()) {}

absl::StatusOr<std::unique_ptr<ClientCore>> ClientCore::Connect(const Cluster& cluster,
                                                                const JobOptions& options,
                                                                ClientModel model,
                                                                Details details) {
  GW_RETURN_IF_ERROR(Validate(cluster));
  const int pservers = cluster.endpoints.size();
  GW_RETURN_IF_ERROR(CheckJobOptions(options, pservers));
  GW_ASSIGN_OR_RETURN(v1::Plan plan, PlanOf(TranspileOptionsOf(options, pservers), model, details));
  GW_ASSIGN_OR_RETURN(const Route route, ParseRoute(options.transport));
  GW_ASSIGN_OR_RETURN(const TraceFile trace,
                      TraceFile::Open(options.trace, cluster.trainer, cluster.trainers + pservers));
  std::unique_ptr<ClientCore> self(
      new ClientCore(cluster, options, std::move(model), std::move(plan), trace));
  GW_ASSIGN_OR_RETURN(self->folder_lock_, ClaimFolder(options, cluster.trainer, cluster.endpoints));
  StoreContents& contents = self->contents_;
  for (const ClientModel::Tensor& tensor : self->model_.tensors)
    contents.tensors.push_back(tensor.values.data());
  for (const Rows& rows : details.rows) {
    GW_RETURN_IF_ERROR(self->CheckRows(rows.table, rows.ids.size(), rows.values.size()));
    contents.rows.push_back(self->Merge(rows.table, rows.ids, rows.values));
  }
  v1::Manifest job;
  *job.add_model() = KindsOf(self->model_.hyperparameters);
  contents.origins = NewOrigins(options, std::move(job));
  std::vector<v1::Setting> settings = JobAgreement::Of(options, option::kScripts).settings;
  settings.insert(settings.end(), details.settings.begin(), details.settings.end());
  const uint32_t trainer = cluster.trainer, trainers = cluster.trainers;
  SessionOptions session{
      cluster.endpoints, trainer,  trainers,        RandomId(),
      cluster.timeout,   settings, details.address, uint32_t(options.replicas.value_or(1))};
  session.route = route;
  session.tracer = trace.tracer();
  if (!self->local_) {
    GW_ASSIGN_OR_RETURN(session.access, Access::Load(cluster.access));
  }
  self->store_ = self->local_ ? NewLocalStore(contents, NewHostUpdater(options.threads.value_or(1)))
                              : NewRemoteStore(std::move(session), contents, cluster.interruption);
  GW_RETURN_IF_ERROR(self->store_->Start());
  contents.rows.clear();
  self->tables_ = std::vector<Table>(self->tables_.size());
  self->steps_ = self->store_->round().started.steps();
  self->totals_.set_complete_steps(self->steps_);
  self->checkpointer_ = std::make_unique<Checkpointer>(
      Checkpointer::Parts{*self->store_, contents, self->options_, trainer, trainers});
  // Nobody knows how long the program will run, but it will take one checkpoint.
  GW_RETURN_IF_ERROR(self->Note(
      self->checkpointer_->ReserveRoom(self->model_.hyperparameters, self->steps_ + 1).status()));
  self->phase_.emplace(self->split_, TimeSplit::kCompute, "program", self->steps_ + 1);
  return self;
}

ClientCore::~ClientCore() {
  if (checkpointer_) Abort(absl::CancelledError("it left without finishing"));
}

absl::Status ClientCore::CheckOpen() const {
  return finished_ ? Refused("the job has finished") : failure_;
}

absl::Status ClientCore::CheckBetweenSteps() const {
  GW_RETURN_IF_ERROR(CheckOpen());
  const bool open = std::count(pushed_.begin(), pushed_.end(), true) > 0 ||
                    std::any_of(tables_.begin(), tables_.end(), [](auto& t) { return t.pushed; });
  return open ? Invalid("gradients have been pushed, but not waited for") : absl::OkStatus();
}

absl::Status ClientCore::CheckRows(size_t table, size_t ids, size_t values) const {
  GW_RETURN_IF_ERROR(CheckOpen());
  if (table >= tables_.size()) return Invalid("there is no table ", table);
  if (ids + tables_[table].ids.size() > INT32_MAX) return Invalid("a step takes 2^31 ids at most");
  if (values == ids * WidthOf(table)) return absl::OkStatus();
  return Invalid("table ", Printable(model_.tables[table].table.name()), " has rows of ",
                 WidthOf(table), ", so ", Count(ids, "id"), " cannot have ",
                 Count(values, "value"));
}

absl::Status ClientCore::Note(const absl::Status& status) {
  failure_.Update(status);
  if (!status.ok()) store_->Abort(status);
  return status;
}

absl::Status ClientCore::UseStore(const std::function<absl::Status(ParameterStore&)>& use) {
  GW_RETURN_IF_ERROR(CheckOpen());
  return Note(use(*store_));
}

absl::Status ClientCore::Push(size_t tensor, absl::Span<const float> gradient) {
  GW_RETURN_IF_ERROR(CheckOpen());
  if (tensor >= pushed_.size()) return Invalid("there is no tensor ", tensor);
  const ClientModel::Tensor& own = model_.tensors[tensor];
  if (gradient.size() != own.values.size()) {
    return Invalid(Printable(own.name), " has ", Count(own.values.size(), "element"),
                   ", but its gradient has ", gradient.size());
  }
  // Its new values would land on what is still being sent.
  if (gradient.data() == own.values.data()) {
    return Invalid("the gradient of ", Printable(own.name), " is the tensor itself");
  }
  pushed_[tensor] = true;
  store_->Push(tensor, gradient.data());
  return absl::OkStatus();
}

absl::Status ClientCore::PullRows(size_t table, absl::Span<const uint64_t> ids,
                                  absl::Span<float> values, bool training) {
  GW_RETURN_IF_ERROR(CheckRows(table, ids.size(), values.size()));
  const TimeSplit::Scope scope(split_, TimeSplit::kCommunication, "rows", steps_ + 1);
  pulled_ids_.Index(ids, positions_);
  pulled_rows_.resize(pulled_ids_.ids().size() * WidthOf(table));
  GW_RETURN_IF_ERROR(Note(
      store_->ReadRows({{uint32_t(table), pulled_ids_.ids(), pulled_rows_.data()}}, training)));
  PoolRows({WidthOf(table), positions_}, pulled_rows_.data(), values.data());
  return absl::OkStatus();
}

absl::Status ClientCore::PushRows(size_t table, absl::Span<const uint64_t> ids,
                                  absl::Span<const float> gradients) {
  GW_RETURN_IF_ERROR(CheckRows(table, ids.size(), gradients.size()));
  const v1::Table& declared = model_.tables[table].table;
  if (declared.frozen()) return Invalid("table ", Printable(declared.name()), " is frozen");
  Table& own = tables_[table];
  own.pushed = true;
  own.ids.insert(own.ids.end(), ids.begin(), ids.end());
  own.gradients.insert(own.gradients.end(), gradients.begin(), gradients.end());
  return absl::OkStatus();
}

Rows ClientCore::Merge(uint32_t index, absl::Span<const uint64_t> ids,
                       absl::Span<const float> values) {
  Table& table = tables_[index];
  table.distinct.Index(ids, positions_);
  const size_t count = table.distinct.ids().size(), width = WidthOf(index);
  table.sums.assign(count * width, 0);
  AddRows(values.data(), 1, positions_, width, table.sums.data());
  table.sightings.assign(count, 0);
  for (const uint32_t position : positions_) ++table.sightings[position];
  return {index, table.distinct.ids(), table.sums, table.sightings};
}

absl::Status ClientCore::SetHyperparameters(const v1::Hyperparameters& hyperparameters) {
  v1::Hyperparameters& own = model_.hyperparameters;
  GW_RETURN_IF_ERROR(ValidateHyperparameters(hyperparameters));
  GW_RETURN_IF_ERROR(CheckSameKinds(own, hyperparameters));
  if (hyperparameters.groups_size() != own.groups_size()) {
    return Invalid("the model has ", Count(own.groups_size(), "optimizer"));
  }
  GW_RETURN_IF_ERROR(CheckTableOptimizers(plan().trainer().tables(), hyperparameters));
  own = hyperparameters;
  return absl::OkStatus();
}

absl::Status ClientCore::Step(v1::Commit commit) {
  const bool works = !commit.has_refresh() && commit.activity() == v1::ACTIVITY_WORKING;
  const TimeSplit::Phase phase = works ? TimeSplit::kCommunication : TimeSplit::kWaiting;
  phase_.emplace(split_, phase, split_.NameOfWait(phase), steps_ + 1);
  if (works) commit.set_busy_seconds(split_.TakeBusySeconds());
  // Only now, so that it has what the program has done to the weights since the last step.
  if (!relaxed() && checkpointer_->DueAt(steps_))
    GW_RETURN_IF_ERROR(Note(checkpointer_->Take(steps_)));
  const bool publishes = !commit.has_refresh();
  commit.set_stop(wants_stop_ && checkpointer_->enabled());
  store_->Commit(std::move(commit));

  const absl::StatusOr<v1::StepTotals> totals =
      store_->AwaitStep([this](const v1::Block& block) { changed_[block.tensor()] = true; });
  if (!totals.ok()) return Note(totals.status());
  totals_ = *totals;
  if (!relaxed()) steps_ = totals_.complete_steps();
  stopping_ |= !relaxed() && totals_.stop();
  if (works) split_.EndStep(totals_.busy_seconds());
  phase_.emplace(split_, TimeSplit::kCompute, "program", steps_ + 1);
  // Each script has saved its own state before its commit.
  return publishes ? Note(checkpointer_->Publish()) : absl::OkStatus();
}

absl::Status ClientCore::Refresh(uint64_t needed) {
  v1::Commit commit;
  commit.set_refresh(needed);
  return Step(std::move(commit));
}

absl::Status ClientCore::Wait(float weight, double loss) {
  GW_RETURN_IF_ERROR(CheckOpen());
  if (!std::isfinite(weight) || weight < 0) return Invalid("a step cannot weigh ", weight);
  // The mean over no samples is NaN, which even a weight of 0 would not cancel.
  const bool counts = weight > 0;
  v1::Commit commit;
  commit.set_weight(weight);
  commit.set_loss_sum(counts ? weight * loss : 0);
  *commit.mutable_hyperparameters() = model_.hyperparameters;
  for (size_t i = 0; i < pushed_.size(); ++i) {
    if (!pushed_[i] || !counts) commit.add_absent(i);
    pushed_[i] = false;
  }
  std::vector<Rows> rows;
  for (size_t i = 0; i < tables_.size(); ++i) {
    Table& table = tables_[i];
    if (std::exchange(table.pushed, false) && counts)
      rows.push_back(Merge(i, table.ids, table.gradients));
    table.ids.clear();
    table.gradients.clear();
  }
  commit.set_rows(!rows.empty());
  if (!rows.empty()) store_->PushRows(std::move(rows));
  if (!relaxed()) return Step(std::move(commit));
  commit.set_staleness(steps_ - std::min(steps_, totals_.complete_steps()));
  GW_RETURN_IF_ERROR(Step(std::move(commit)));
  script_due_ = checkpointer_->DueAt(++steps_);
  const uint64_t needed = std::max(StepsNeededFor(steps_ + 1, staleness_), script_due_.value_or(0));
  if (totals_.complete_steps() < needed) GW_RETURN_IF_ERROR(Refresh(needed));
  return script_due_ ? Note(checkpointer_->Take(*script_due_)) : absl::OkStatus();
}

absl::StatusOr<bool> ClientCore::SitOut(v1::Activity activity) {
  GW_RETURN_IF_ERROR(CheckBetweenSteps());
  if (local_ || all_finished_) return false;
  const bool finishes = activity == v1::ACTIVITY_FINISHED;
  if (relaxed()) {
    // Trainer 0 saves the job's results, so it waits for all of them.
    GW_RETURN_IF_ERROR(Refresh(finishes && first_ ? UINT64_MAX : steps_));
    if (finishes && first_) steps_ = totals_.complete_steps();
    all_finished_ = finishes;
    GW_RETURN_IF_ERROR(FetchExactWeights());
    return false;
  }
  v1::Commit commit;
  commit.set_activity(activity);
  GW_RETURN_IF_ERROR(Step(std::move(commit)));
  all_finished_ = totals_.activity() == v1::ACTIVITY_FINISHED;
  GW_RETURN_IF_ERROR(FetchExactWeights());
  return totals_.activity() < activity;
}

// Only at the end, since a trainer that resumes from a checkpoint gets rounded ones.
absl::Status ClientCore::FetchExactWeights() {
  if (!all_finished_) return absl::OkStatus();
  const absl::StatusOr<std::vector<uint32_t>> tensors = ReadExactWeights(*store_, contents_);
  if (!tensors.ok()) return Note(tensors.status());
  for (const uint32_t tensor : *tensors) changed_[tensor] = true;
  return absl::OkStatus();
}

absl::Status ClientCore::SitOutAll(v1::Activity activity) {
  for (bool again = true; again;) {
    GW_ASSIGN_OR_RETURN(again, SitOut(activity));
  }
  return absl::OkStatus();
}

absl::Status ClientCore::CatchUp() { return SitOutAll(v1::ACTIVITY_WAITING); }

absl::Status ClientCore::Finish() {
  GW_RETURN_IF_ERROR(SitOutAll(v1::ACTIVITY_FINISHED));
  if (!relaxed() && !local_ && checkpointer_->enabled()) {
    // Once more, for the scripts to have saved their state.
    v1::Commit commit;
    commit.set_activity(v1::ACTIVITY_FINISHED);
    GW_RETURN_IF_ERROR(Step(std::move(commit)));
  }
  GW_RETURN_IF_ERROR(Note(checkpointer_->Conclude(steps_)));
  phase_.reset();
  GW_RETURN_IF_ERROR(Note(store_->Finish()));
  finished_ = true;
  folder_lock_.reset();
  if (const auto line = split_.Describe(); line && first_ && trace_.tracer()) Log(*line);
  // A finished job that is run again makes no step, and leaves its trace as it is.
  const bool rerun = steps_ > 0 && steps_ == store_->round().started.steps();
  return rerun ? absl::OkStatus() : trace_.Write();
}

void ClientCore::Abort(const absl::Status& cause) {
  if (CheckOpen().ok()) Note(cause).IgnoreError();
}

std::vector<uint32_t> ClientCore::TakeChanged() {
  std::vector<uint32_t> tensors;
  for (size_t i = 0; i < changed_.size(); ++i) {
    if (changed_[i]) tensors.push_back(i);
    changed_[i] = false;
  }
  return tensors;
}

}  // namespace gradwire
