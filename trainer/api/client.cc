#include "gradwire/client.h"

#include <algorithm>
#include <cmath>

#include "common/base/environment.h"
#include "common/base/machine.h"
#include "common/base/report.h"
#include "common/optimizer/hyperparameters.h"
#include "common/plan/transpiler.h"
#include "common/rpc/endpoint.h"
#include "common/table/pages.h"
#include "common/table/pooling.h"
#include "common/table/table_set.h"
#include "trainer/client/local_store.h"
#include "trainer/client/remote_store.h"

namespace gradwire {
namespace {

absl::Status Validate(const ClientOptions& options) {
  if (options.trainers < 1 || options.trainers > kMaxTrainers || options.trainer < 0 ||
      options.trainer >= options.trainers) {
    return Invalid("there cannot be a trainer ", options.trainer, " of ", options.trainers);
  }
  GW_RETURN_IF_ERROR(CheckTimeoutFlag(options.timeout));
  if (!options.endpoints.empty()) return CheckEndpointsFlag(options.endpoints);
  if (options.trainers == 1) return absl::OkStatus();
  return Invalid("trainer ", options.trainer, " of ", options.trainers, " needs endpoints, or ",
                 env::kEndpoints);
}

absl::StatusOr<v1::Plan> PlanOf(const ClientOptions& options, const ClientModel& model) {
  GW_RETURN_IF_ERROR(ValidateHyperparameters(model.hyperparameters));
  const auto check_group = [&](const std::string& name, uint32_t group) {
    if (group < uint32_t(model.hyperparameters.groups_size())) return absl::OkStatus();
    return Invalid("there is no optimizer ", group, " for ", Printable(name));
  };
  TranspileOptions transpile{
      .pservers = std::max<int>(1, options.endpoints.size()),
      .block_bytes = options.block_bytes,
      .seed = options.seed,
      .relaxed = options.mode != ClientOptions::kSync && !options.endpoints.empty()};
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
  return plan;
}

}  // namespace

absl::StatusOr<ClientOptions> ClientOptions::FromEnvironment() {
  std::optional<std::vector<std::string>> endpoints;
  std::optional<int> rank, size;
  std::optional<absl::Duration> timeout;
  GW_RETURN_IF_ERROR(ReadVariable(env::kEndpoints, endpoints));
  GW_RETURN_IF_ERROR(ReadVariable(env::kRank, rank));
  GW_RETURN_IF_ERROR(ReadVariable(env::kWorldSize, size));
  GW_RETURN_IF_ERROR(ReadVariable(env::kTimeout, timeout));
  if (endpoints) GW_RETURN_IF_ERROR(Annotate(CheckEndpointsFlag(*endpoints), env::kEndpoints));
  if (size.value_or(1) > 1 && !rank) return Invalid(env::kWorldSize, " needs ", env::kRank);
  return ClientOptions{endpoints.value_or(std::vector<std::string>()), rank.value_or(0),
                       size.value_or(1), timeout.value_or(kDefaultTimeout)};
}

class Client::Impl {
 public:
  struct Table {
    // What has been pushed in this step.
    bool pushed = false;
    std::vector<uint64_t> ids;
    std::vector<float> gradients;
    // The same, merged.
    IdSet distinct;
    std::vector<float> sums;
    std::vector<uint32_t> sightings;
  };

  absl::Status CheckOpen() const { return finished ? Refused("the job has finished") : failure; }

  absl::Status CheckBetweenSteps() const {
    GW_RETURN_IF_ERROR(CheckOpen());
    const bool open = std::count(pushed.begin(), pushed.end(), true) > 0 ||
                      std::any_of(tables.begin(), tables.end(), [](auto& t) { return t.pushed; });
    return open ? Invalid("gradients have been pushed, but not waited for") : absl::OkStatus();
  }

  // Keeps an error of the store's.
  absl::Status Note(const absl::Status& status) {
    failure.Update(status);
    if (!status.ok()) store->Abort(status);
    return status;
  }

  absl::Status CheckRows(size_t table, size_t ids, size_t values) const {
    GW_RETURN_IF_ERROR(CheckOpen());
    if (table >= tables.size()) return Invalid("there is no table ", table);
    if (ids + tables[table].ids.size() > INT32_MAX) return Invalid("a step takes 2^31 ids at most");
    if (values == ids * specs[table].width()) return absl::OkStatus();
    return Invalid("table ", Printable(specs[table].name()), " has rows of ", specs[table].width(),
                   ", so ", Count(ids, "id"), " cannot have ", Count(values, "value"));
  }

  void Index(absl::Span<const uint64_t> ids, IdSet& distinct) {
    positions.resize(ids.size());
    distinct.Clear();
    distinct.Add(ids, positions.data());
    distinct.SortByBucket();
    distinct.Renumber(absl::MakeSpan(positions));
  }

  Rows Merge(uint32_t index) {
    Table& table = tables[index];
    Index(table.ids, table.distinct);
    const size_t count = table.distinct.ids().size(), width = specs[index].width();
    table.sums.assign(count * width, 0);
    AddRows(table.gradients.data(), 1, positions, width, table.sums.data());
    table.sightings.assign(count, 0);
    for (const uint32_t position : positions) ++table.sightings[position];
    table.ids.clear();
    table.gradients.clear();
    return {index, table.distinct.ids(), table.sums, table.sightings};
  }

  absl::Status Step(v1::Commit commit) {
    store->Commit(std::move(commit));
    const absl::StatusOr<v1::StepTotals> totals = store->AwaitStep(nullptr);
    if (totals.ok()) complete_steps = totals->complete_steps();
    return Note(totals.status());
  }

  absl::Status Refresh(uint64_t needed) {
    v1::Commit commit;
    commit.set_refresh(needed);
    return Step(std::move(commit));
  }

  ClientModel model;
  TableSet::Specs specs;
  bool relaxed = false;
  uint64_t staleness = UINT64_MAX;

  std::vector<bool> pushed;
  std::vector<Table> tables;
  IdSet pulled_ids;
  std::vector<float> pulled_rows;
  std::vector<uint32_t> positions;
  uint64_t steps = 0;
  uint64_t complete_steps = 0;
  bool finished = false;
  absl::Status failure;
  // Last, since it reads the rest until it is gone.
  std::unique_ptr<ParameterStore> store;
};

Client::Client(std::unique_ptr<Impl> impl) : impl_(std::move(impl)) {}
Client::~Client() = default;

absl::StatusOr<std::unique_ptr<Client>> Client::Connect(const ClientOptions& options,
                                                        ClientModel model) {
  GW_RETURN_IF_ERROR(Validate(options));
  StoreContents contents;
  GW_ASSIGN_OR_RETURN(contents.plan, PlanOf(options, model));
  for (const ClientModel::Tensor& tensor : model.tensors)
    contents.tensors.push_back(tensor.values.data());
  auto impl = std::make_unique<Impl>();
  impl->specs = contents.plan.trainer().tables();
  impl->relaxed = contents.plan.pservers(0).relaxed();
  if (options.mode == ClientOptions::kSsp) impl->staleness = options.staleness;
  impl->pushed.resize(model.tensors.size());
  impl->tables.resize(model.tables.size());
  impl->model = std::move(model);
  v1::Setting bound;
  bound.set_name("the staleness");
  bound.set_value(options.mode == ClientOptions::kSsp ? absl::StrCat(options.staleness) : "");
  impl->store = options.endpoints.empty()
                    ? NewLocalStore(std::move(contents), 1)
                    : NewRemoteStore({options.endpoints,
                                      uint32_t(options.trainer),
                                      uint32_t(options.trainers),
                                      RandomId(),
                                      options.timeout,
                                      {bound}},
                                     std::move(contents), options.interruption);
  GW_RETURN_IF_ERROR(impl->store->Start());
  return std::unique_ptr<Client>(new Client(std::move(impl)));
}

absl::Status Client::Push(size_t tensor, absl::Span<const float> gradient) {
  GW_RETURN_IF_ERROR(impl_->CheckOpen());
  if (tensor >= impl_->pushed.size()) return Invalid("there is no tensor ", tensor);
  const ClientModel::Tensor& own = impl_->model.tensors[tensor];
  if (gradient.size() != own.values.size()) {
    return Invalid(Printable(own.name), " has ", Count(own.values.size(), "element"),
                   ", but its gradient has ", gradient.size());
  }
  // Its new values would land on what is still being sent.
  if (gradient.data() == own.values.data()) {
    return Invalid("the gradient of ", Printable(own.name), " is the tensor itself");
  }
  impl_->pushed[tensor] = true;
  impl_->store->Push(tensor, gradient.data());
  return absl::OkStatus();
}

absl::Status Client::PullRows(size_t table, absl::Span<const uint64_t> ids,
                              absl::Span<float> values, bool training) {
  Impl& self = *impl_;
  GW_RETURN_IF_ERROR(self.CheckRows(table, ids.size(), values.size()));
  self.Index(ids, self.pulled_ids);
  const size_t width = self.specs[table].width();
  self.pulled_rows.resize(self.pulled_ids.ids().size() * width);
  GW_RETURN_IF_ERROR(self.Note(self.store->ReadRows(
      {{uint32_t(table), self.pulled_ids.ids(), self.pulled_rows.data()}}, training)));
  PoolRows({width, self.positions}, self.pulled_rows.data(), values.data());
  return absl::OkStatus();
}

absl::Status Client::PushRows(size_t table, absl::Span<const uint64_t> ids,
                              absl::Span<const float> gradients) {
  GW_RETURN_IF_ERROR(impl_->CheckRows(table, ids.size(), gradients.size()));
  const v1::Table& declared = impl_->model.tables[table].table;
  if (declared.frozen()) return Invalid("table ", Printable(declared.name()), " is frozen");
  Impl::Table& own = impl_->tables[table];
  own.pushed = true;
  own.ids.insert(own.ids.end(), ids.begin(), ids.end());
  own.gradients.insert(own.gradients.end(), gradients.begin(), gradients.end());
  return absl::OkStatus();
}

absl::Status Client::SetHyperparameters(const v1::Hyperparameters& hyperparameters) {
  v1::Hyperparameters& own = impl_->model.hyperparameters;
  GW_RETURN_IF_ERROR(ValidateHyperparameters(hyperparameters));
  GW_RETURN_IF_ERROR(CheckSameKinds(own, hyperparameters));
  if (hyperparameters.groups_size() != own.groups_size()) {
    return Invalid("the model has ", Count(own.groups_size(), "optimizer"));
  }
  GW_RETURN_IF_ERROR(CheckTableOptimizers(impl_->specs, hyperparameters));
  own = hyperparameters;
  return absl::OkStatus();
}

absl::Status Client::Wait(float weight) {
  Impl& self = *impl_;
  GW_RETURN_IF_ERROR(self.CheckOpen());
  if (!std::isfinite(weight) || weight < 0) return Invalid("a step cannot weigh ", weight);
  v1::Commit commit;
  commit.set_weight(weight);
  *commit.mutable_hyperparameters() = self.model.hyperparameters;
  for (size_t i = 0; i < self.pushed.size(); ++i) {
    if (!self.pushed[i]) commit.add_absent(i);
    self.pushed[i] = false;
  }
  std::vector<Rows> rows;
  for (size_t i = 0; i < self.tables.size(); ++i) {
    if (std::exchange(self.tables[i].pushed, false)) rows.push_back(self.Merge(i));
  }
  commit.set_rows(!rows.empty());
  if (!rows.empty()) self.store->PushRows(std::move(rows));
  if (self.relaxed) commit.set_staleness(self.steps - std::min(self.steps, self.complete_steps));
  GW_RETURN_IF_ERROR(self.Step(std::move(commit)));
  const uint64_t needed = StepsNeededFor(++self.steps + 1, self.staleness);
  return self.relaxed && self.complete_steps < needed ? self.Refresh(needed) : absl::OkStatus();
}

uint64_t Client::steps() const { return impl_->steps; }

absl::Status Client::ForEachRow(size_t table, const VisitRows& visit) {
  GW_RETURN_IF_ERROR(impl_->CheckRows(table, 0, 0));
  const auto scan = [this](const RowScan& page) { return impl_->store->ScanRows(page); };
  return impl_->Note(
      ForEachPage(scan, table, impl_->specs[table].width(), false, [&](const OwnedRows& page) {
        visit(page.ids, page.values);
        return absl::OkStatus();
      }));
}

absl::Status Client::CatchUp() {
  GW_RETURN_IF_ERROR(impl_->CheckBetweenSteps());
  return impl_->relaxed ? impl_->Refresh(impl_->steps) : absl::OkStatus();
}

absl::Status Client::Finish() {
  GW_RETURN_IF_ERROR(impl_->CheckBetweenSteps());
  GW_RETURN_IF_ERROR(impl_->Note(impl_->store->Finish()));
  impl_->finished = true;
  return absl::OkStatus();
}

bool Client::failed() const { return !impl_->failure.ok(); }

void Client::Abort(const std::string& reason) {
  if (impl_->CheckOpen().ok()) impl_->Note(absl::CancelledError(reason)).IgnoreError();
}

}  // namespace gradwire
