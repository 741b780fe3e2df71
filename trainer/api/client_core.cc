#include "trainer/api/client_core.h"

#include <algorithm>
#include <cmath>

#include "common/base/report.h"
#include "common/job/commit.h"
#include "common/job/job_spec.h"
#include "common/optimizer/host_updater.h"
#include "common/optimizer/hyperparameters.h"
#include "common/rows/pooling.h"
#include "common/rows/table_spec.h"
#include "trainer/client/system_runtime.h"

namespace gradwire {
namespace {

// A program that chooses its own data has a next part for as long as it likes.
absl::Status BeginNextStep(Worker& worker) {
  GW_ASSIGN_OR_RETURN(const std::optional<Part> part, worker.NextPart());
  return part ? worker.BeginStep(*part).status() : absl::OkStatus();
}

// Puts a table's initial rows in the order that a store takes. An id's rows are added up.
OwnedRows InOrderOfBucket(const Rows& rows, size_t width) {
  IdList ids(rows.ids);
  OwnedRows sorted{rows.table, {ids.Distinct().begin(), ids.Distinct().end()}};
  sorted.values.assign(sorted.ids.size() * width, 0);
  AddRows(rows.values.data(), 1, ids.Positions(), width, sorted.values.data());
  return sorted;
}

}  // namespace

ClientCore::ClientCore(const SessionOptions& cluster, ClientModel model,
                       const ModelDetails& details, TraceFile trace)
    : model_(std::move(model)),
      is_trainer_0_(cluster.trainer == 0),
      takes_checkpoints_(details.takes_checkpoints),
      trace_(std::move(trace)),
      split_(trace_.tracer().get(), cluster.endpoints.empty()),
      pushed_(model_.tensors.size()),
      changed_(model_.tensors.size()),
      row_gradients_(model_.tables.size()) {}

absl::StatusOr<std::unique_ptr<ClientCore>> ClientCore::Connect(SessionOptions cluster,
                                                                const JobOptions& options,
                                                                ClientModel model,
                                                                const ModelDetails& details) {
  const int pservers = cluster.endpoints.size();
  GW_RETURN_IF_ERROR(CheckJobOptions(options, pservers));
  Worker::Setup setup{options};
  GW_ASSIGN_OR_RETURN(setup.contents.plan,
                      PlanOf(TranspileOptionsOf(options, pservers), model, details));
  GW_ASSIGN_OR_RETURN(const TraceFile trace,
                      TraceFile::Open(options.trace, cluster.trainer, cluster.trainers + pservers));
  // They outlive the core if that fails to start, since its session may still be sending them.
  std::vector<OwnedRows> initial_rows;
  std::unique_ptr<ClientCore> self(new ClientCore(cluster, std::move(model), details, trace));
  GW_ASSIGN_OR_RETURN(self->folder_lock_,
                      ClaimFolder(options, cluster.trainer == 0, cluster.endpoints));
  for (const ClientModel::Tensor& tensor : self->model_.tensors)
    setup.contents.tensors.push_back(tensor.values.data());
  for (const Rows& rows : details.rows) {
    GW_RETURN_IF_ERROR(self->CheckRows(rows.table, rows.ids.size(), rows.values.size()));
    initial_rows.push_back(InOrderOfBucket(rows, self->WidthOf(rows.table)));
    setup.contents.rows.push_back(initial_rows.back().view());
  }
  cluster.tracer = trace.tracer();
  const std::vector<v1::Setting> agreed = JobAgreement::Of(options, option::kScripts).settings;
  cluster.settings.insert(cluster.settings.begin(), agreed.begin(), agreed.end());
  if (pservers > 0) {
    GW_ASSIGN_OR_RETURN(cluster.access, Access::Load(cluster.access.options));
  }
  if (pservers == 0 || options.mode == "geo")
    setup.updater = NewHostUpdater(options.threads.value_or(1));
  setup.cluster = std::move(cluster);
  *setup.job.add_model() = OptimizerKindsOf(self->model_.hyperparameters);
  setup.takes_checkpoints = details.takes_checkpoints;
  setup.wants_to_stop = [core = self.get()] { return core->wants_to_stop_.load(); };

  self->worker_ = std::make_unique<Worker>(std::move(setup), self->split_, SystemRuntime());
  GW_RETURN_IF_ERROR(self->AwaitStep([&](Worker& worker) {
    GW_RETURN_IF_ERROR(worker.Start());
    worker.Listen({.on_block = [core = self.get()](const v1::Block& block) {
      core->changed_[block.tensor()] = true;
    }});
    // Nobody knows how long the program will run, but it will take one checkpoint.
    GW_RETURN_IF_ERROR(worker.checkpointer()
                           .ReserveRoom(self->model_.hyperparameters, self->steps() + 1)
                           .status());
    return BeginNextStep(worker);
  }));
  const bool reads_ahead = pservers > 0 && options.mode == "async";
  self->reader_.emplace(self->worker_->store(), self->worker_->plan(), reads_ahead);
  return self;
}

absl::Status ClientCore::CheckOpen() const {
  return finished_ ? Refused("the job has finished") : failure_;
}

absl::Status ClientCore::CheckIds(size_t table, size_t ids) const {
  GW_RETURN_IF_ERROR(CheckOpen());
  if (table >= row_gradients_.size()) return Invalid("there is no table ", table);
  return ids > INT32_MAX ? Invalid("a step takes 2^31 ids at most") : absl::OkStatus();
}

absl::Status ClientCore::CheckRows(size_t table, size_t ids, size_t values) const {
  GW_RETURN_IF_ERROR(CheckIds(table, ids));
  if (values == ids * WidthOf(table)) return absl::OkStatus();
  return Invalid("table ", Printable(model_.tables[table].table.name()), " has rows of ",
                 WidthOf(table), ", so ", Count(ids, "id"), " cannot have ",
                 Count(values, "value"));
}

absl::Status ClientCore::UseWorker(const std::function<absl::Status(Worker&)>& use) {
  GW_RETURN_IF_ERROR(CheckOpen());
  const absl::Status status = use(*worker_);
  if (!status.ok()) Abort(status);
  return status;
}

absl::Status ClientCore::AwaitStep(const std::function<absl::Status(Worker&)>& use) {
  program_time_.reset();
  GW_RETURN_IF_ERROR(UseWorker(use));
  program_time_.emplace(split_, TimeSplit::kCompute, "program", steps() + 1);
  return absl::OkStatus();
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
  worker_->Push(tensor, gradient.data());
  return absl::OkStatus();
}

absl::Status ClientCore::PullRows(const RowLookup& lookup) {
  GW_RETURN_IF_ERROR(BeginLookups({lookup}, {}).status());
  return EndLookupsWithin(absl::InfiniteDuration()).status();
}

absl::Status ClientCore::CheckAnnounced(absl::Span<const RowLookup> lookups) const {
  for (const RowLookup& lookup : lookups)
    GW_RETURN_IF_ERROR(CheckIds(lookup.table, lookup.ids.size()));
  return absl::OkStatus();
}

absl::Status ClientCore::UseReader(absl::FunctionRef<absl::Status(RowReader&)> use) {
  const TimeSplit::Scope scope(split_, TimeSplit::kCommunication, "rows", steps() + 1);
  return UseWorker([&](Worker&) { return use(*reader_); });
}

absl::StatusOr<RowReader::IdLists> ClientCore::BeginLookups(absl::Span<const RowLookup> lookups,
                                                            absl::Span<const RowLookup> guesses) {
  for (const RowLookup& lookup : lookups)
    GW_RETURN_IF_ERROR(CheckRows(lookup.table, lookup.ids.size(), lookup.values.size()));
  GW_RETURN_IF_ERROR(CheckAnnounced(guesses));
  return reader_->Begin(lookups, guesses);
}

absl::StatusOr<bool> ClientCore::EndLookupsWithin(absl::Duration patience) {
  bool ended = false;
  GW_RETURN_IF_ERROR(UseReader([&](RowReader& reader) {
    GW_ASSIGN_OR_RETURN(ended, reader.EndWithin(patience));
    return absl::OkStatus();
  }));
  return ended;
}

absl::Status ClientCore::Prefetch(absl::Span<const RowLookup> lookups) {
  GW_RETURN_IF_ERROR(CheckAnnounced(lookups));
  return UseReader([&](RowReader& reader) { return reader.Prefetch(lookups); });
}

absl::Status ClientCore::CheckLearns(size_t table) const {
  const v1::Table& declared = model_.tables[table].table;
  if (declared.frozen()) return Invalid("table ", Printable(declared.name()), " is frozen");
  return absl::OkStatus();
}

absl::Status ClientCore::PushRows(size_t table, absl::Span<const uint64_t> ids,
                                  absl::Span<const float> gradients) {
  GW_RETURN_IF_ERROR(CheckRows(table, ids.size(), gradients.size()));
  GW_RETURN_IF_ERROR(CheckLearns(table));
  std::shared_ptr<RowGradient>& own = row_gradients_[table];
  if (!own) own = std::make_shared<RowGradient>(WidthOf(table));
  GW_RETURN_IF_ERROR(CheckIds(table, own->id_count() + ids.size()));
  own->Add(std::make_shared<IdList>(ids), gradients.data(), WidthOf(table));
  return absl::OkStatus();
}

absl::Status ClientCore::PushRows(size_t table, std::shared_ptr<RowGradient> gradient) {
  GW_RETURN_IF_ERROR(
      CheckRows(table, gradient->id_count(), gradient->id_count() * gradient->width()));
  GW_RETURN_IF_ERROR(CheckLearns(table));
  row_gradients_[table] = std::move(gradient);
  return absl::OkStatus();
}

absl::Status ClientCore::WriteTable(const TableContents& contents) {
  return UseWorker([&](Worker& worker) {
    GW_RETURN_IF_ERROR(reader_->Clear());
    return worker.state().WriteTable(contents);
  });
}

absl::Status ClientCore::SetHyperparameters(const v1::Hyperparameters& hyperparameters) {
  v1::Hyperparameters& own = model_.hyperparameters;
  GW_RETURN_IF_ERROR(ValidateHyperparameters(hyperparameters));
  GW_RETURN_IF_ERROR(CheckSameKinds(own, hyperparameters));
  if (hyperparameters.groups_size() < own.groups_size()) {
    return Invalid("the model has ", Count(own.groups_size(), "optimizer"));
  }
  GW_RETURN_IF_ERROR(CheckAdopted(worker_->plan().trainer().tensors(), hyperparameters));
  GW_RETURN_IF_ERROR(CheckTableOptimizers(worker_->plan().trainer().tables(), hyperparameters));
  own = hyperparameters;
  return absl::OkStatus();
}

absl::Status ClientCore::CheckRound(const RoundOptions& round) const {
  GW_RETURN_IF_ERROR(CheckNote(round.note));
  if (round.meeting && !worker_->merges_gradients()) return Invalid("only a sync job has meetings");
  if (worker_->lockstep()) return absl::OkStatus();
  // The other trainers do not wait, so a checkpoint that came later would not have whole steps.
  if (takes_checkpoints_ && worker_->checkpoint_is_due() && !round.continues)
    return Invalid("a checkpoint is due, and a relaxed job must take it before the next step");
  return absl::OkStatus();
}

absl::Status ClientCore::Wait(float weight, double loss, const RoundOptions& round) {
  GW_RETURN_IF_ERROR(BeginWait(weight, loss, round));
  return EndWait();
}

bool ClientCore::begins_wait_at_once() const {
  return worker_->merges_gradients() && (takes_checkpoints_ || !worker_->checkpoint_is_due());
}

absl::Status ClientCore::BeginWait(float weight, double loss, const RoundOptions& round) {
  GW_RETURN_IF_ERROR(CheckOpen());
  GW_RETURN_IF_ERROR(CheckRound(round));
  if (!std::isfinite(weight) || weight < 0) return Invalid("a step cannot weigh ", weight);
  // The mean over no samples is NaN, which even a weight of 0 would not cancel.
  const bool counts = weight > 0 && !round.meeting;
  wire::Commit commit;
  commit.set_note(round.note);
  commit.set_agenda(round.agenda);
  commit.set_meeting(round.meeting);
  commit.set_continues(round.continues);
  commit.set_skips_tables(round.skips_tables);
  commit.set_measure(round.measure);
  commit.set_keep_gradient(round.keep_gradient);
  commit.set_weight(weight);
  commit.set_loss_sum(counts ? weight * loss : 0);
  *commit.mutable_hyperparameters() = model_.hyperparameters;
  for (size_t i = 0; i < pushed_.size(); ++i) {
    if (!pushed_[i] || !counts) commit.add_absent(i);
    pushed_[i] = false;
  }
  std::vector<Rows> rows;
  for (size_t i = 0; i < row_gradients_.size(); ++i) {
    std::shared_ptr<RowGradient> gradient = std::exchange(row_gradients_[i], nullptr);
    if (gradient && counts && !round.skips_tables)
      rows.push_back(committed_rows_.emplace_back(std::move(gradient))->Merged(i));
  }
  commit.set_rows(!rows.empty());
  continues_ = round.continues;
  program_time_.reset();
  return UseWorker([&](Worker& worker) {
    GW_RETURN_IF_ERROR(reader_->BeforeRound(!round.meeting));
    if (!rows.empty()) worker.PushRows(std::move(rows));
    GW_RETURN_IF_ERROR(worker.Commit(std::move(commit)));
    reader_->IndexAnnounced();
    return absl::OkStatus();
  });
}

absl::Status ClientCore::EndWait() {
  return AwaitStep([&](Worker& worker) {
    GW_RETURN_IF_ERROR(worker.EndStep());
    committed_rows_.clear();
    // Beginning the next step of a relaxed job may take a refresh, which has totals of its own.
    totals_ = worker.totals();
    return totals_.postponed() || continues_ ? absl::OkStatus() : BeginNextStep(worker);
  });
}

absl::StatusOr<bool> ClientCore::SitOut(wire::Activity activity, const std::string& note) {
  GW_RETURN_IF_ERROR(CheckOpen());
  GW_RETURN_IF_ERROR(CheckNote(note));
  const auto is_pushed = [](const auto& gradient) { return gradient != nullptr; };
  if (std::ranges::count(pushed_, true) > 0 || std::ranges::any_of(row_gradients_, is_pushed))
    return Invalid("gradients have been pushed, but not waited for");
  bool again = false;
  GW_RETURN_IF_ERROR(AwaitStep([&](Worker& worker) {
    if (worker.all_have_finished()) return absl::OkStatus();
    GW_RETURN_IF_ERROR(reader_->Clear());
    GW_ASSIGN_OR_RETURN(again, worker.SitOut(activity, note));
    totals_ = worker.totals();
    // The exact weights come only now, since a trainer that resumes from a checkpoint gets rounded
    // ones.
    return worker.all_have_finished() ? worker.FetchExactWeights() : absl::OkStatus();
  }));
  return again;
}

absl::Status ClientCore::SitOutAll(wire::Activity activity) {
  for (bool again = true; again;) {
    GW_ASSIGN_OR_RETURN(again, SitOut(activity));
  }
  return absl::OkStatus();
}

absl::Status ClientCore::Finish() {
  GW_RETURN_IF_ERROR(SitOutAll(wire::ACTIVITY_FINISHED));
  program_time_.reset();
  GW_RETURN_IF_ERROR(UseWorker(&Worker::Conclude));
  GW_RETURN_IF_ERROR(UseWorker(&Worker::Finish));
  finished_ = true;
  folder_lock_.reset();
  if (const auto line = split_.Describe(); line && is_trainer_0_ && trace_.tracer()) Log(*line);
  // A finished job that is run again makes no step, and leaves its trace as it is.
  const bool rerun = steps() > 0 && steps() == worker_->view().steps();
  return rerun ? absl::OkStatus() : trace_.Write();
}

void ClientCore::Abort(const absl::Status& cause) {
  if (!CheckOpen().ok()) return;
  failure_ = cause;
  worker_->Abort(cause);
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
