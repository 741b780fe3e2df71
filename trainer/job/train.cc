#include "trainer/job/train.h"

#include <algorithm>

#include "common/base/fingerprint.h"
#include "common/base/machine.h"
#include "common/base/report.h"
#include "trainer/client/local_store.h"
#include "trainer/client/remote_store.h"
#include "trainer/job/device.h"
#include "trainer/job/job_flags.h"
#include "trainer/job/loop.h"
#include "trainer/job/peers.h"

namespace gradwire {
namespace {

// Evaluation is slow in batches that are much smaller.
constexpr int64_t kMinEvalRows = 64;

// The source's own fingerprint, or else one of a few of its rows.
absl::StatusOr<uint64_t> FingerprintOf(const DataSource& data, const SampleSpec& spec) {
  if (const std::optional<uint64_t> own = data.fingerprint()) return *own;
  const int64_t count = std::min<int64_t>(64, data.size());
  GW_ASSIGN_OR_RETURN(const Source some, Materialize(data, spec, count, data.size() / count));
  return some->fingerprint().value_or(0);
}

bool HasStatistics(const v1::Program& program) {
  return std::any_of(program.parameters().begin(), program.parameters().end(),
                     [](auto& parameter) { return parameter.role() == v1::Parameter::STATISTIC; });
}

int64_t TotalSteps(const JobOptions& options, int64_t steps_per_epoch) {
  if (options.steps && !options.epochs) return *options.steps;
  const int64_t epochs = std::min(options.epochs.value_or(1), INT64_MAX / 64 / steps_per_epoch);
  return std::min(options.steps.value_or(INT64_MAX), epochs * steps_per_epoch);
}

class Trainer {
 public:
  Trainer(const TrainRequest& request, Workload& workload)
      : request_(request),
        options_(request.options),
        cluster_(request.cluster),
        workload_(workload),
        order_{workload.data->size(), options_.batch_size, options_.shuffle, options_.seed,
               workload.data->window()},
        total_steps_(TotalSteps(options_, order_.steps_per_epoch())),
        relaxed_(options_.mode != "sync" && !cluster_.endpoints.empty()),
        max_rows_(std::max(
            PartOf(order_.SizeOf(1), relaxed_ ? 0 : cluster_.trainer, cluster_.trainers).size,
            workload.eval_data ? kMinEvalRows : 1)),
        reporter_(cluster_.trainer == 0 ? request_.progress : Progress::kNone, total_steps_) {}

  absl::Status Run() {
    GW_ASSIGN_OR_RETURN(const Recipe recipe,
                        Recipe::Create(options_, workload_.program, total_steps_));
    GW_RETURN_IF_ERROR(Prepare());
    absl::Status status = Join(recipe);
    if (status.ok()) status = RunSteps(recipe);
    if (status.ok()) status = store_->Finish();
    if (!status.ok() && store_ != nullptr) store_->Abort(status);
    // The loader may be waiting in the store, and the store may be reading the loader's batches.
    if (loop_ != nullptr) loop_->StopLoading();
    return status;
  }

 private:
  // The files that this trainer writes, of the two that it is given.
  std::vector<std::string> Outputs(const std::string& path, const std::string& extra) const {
    std::vector<std::string> paths = {path, extra};
    std::erase_if(paths, [&](const std::string& p) { return p.empty() || cluster_.trainer != 0; });
    return paths;
  }

  absl::Status Prepare() {
    for (const std::string& path : Outputs(options_.save, request_.extra_save)) {
      GW_RETURN_IF_ERROR(Annotate(CheckWritable(path), "--save"));
    }
    for (const std::string& path : Outputs(options_.metrics, request_.extra_metrics)) {
      GW_RETURN_IF_ERROR(Annotate(CheckWritable(path), "--metrics"));
    }
    ExecutorOptions executor{max_rows_};
    executor.read_rows = [this](absl::Span<const RowQuery> queries, bool training) {
      return store_->ReadRows(queries, training);
    };
    if (cluster_.trainers > 1 && !relaxed_ && options_.batch_norm == "global" &&
        HasStatistics(workload_.program)) {
      peers_ = std::make_unique<Peers>(request_);
      executor.all_reduce = [this](absl::Span<double> sums) {
        return peers_->AllReduce(sums, loop_->step());
      };
    }
    GW_ASSIGN_OR_RETURN(OpenedDevice device, OpenDevice(options_, request_.local_rank));
    if (request_.progress != Progress::kNone) Print("device: " + device.name);
    backend_ = std::move(device.backend);
    GW_ASSIGN_OR_RETURN(executor_, workload_.Load(*backend_, std::move(executor), options_.seed,
                                                  cluster_.trainer == 0));
    return absl::OkStatus();
  }

  absl::Status Join(const Recipe& recipe) {
    if (peers_ == nullptr) return StartStore(recipe, "");
    return peers_->Connect(
        [&](const std::string& address) -> absl::StatusOr<std::vector<std::string>> {
          GW_RETURN_IF_ERROR(StartStore(recipe, address));
          return store_->Addresses();
        });
  }

  absl::Status StartStore(const Recipe& recipe, const std::string& address) {
    TranspileOptions transpile =
        TranspileOptionsOf(options_, std::max<int>(1, cluster_.endpoints.size()));
    transpile.relaxed = relaxed_;
    transpile.table_optimizers = recipe.tables();
    StoreContents contents;
    GW_ASSIGN_OR_RETURN(contents.plan, Transpile(workload_.program, transpile));
    for (int i = 0; i < workload_.program.parameters_size(); ++i) {
      contents.tensors.push_back(executor_->parameter(i).data());
    }
    if (cluster_.trainer == 0) {
      GW_ASSIGN_OR_RETURN(contents.rows, workload_.InitialRows());
    }
    if (cluster_.endpoints.empty()) {
      store_ = NewLocalStore(std::move(contents), options_.threads.value_or(1));
      return store_->Start();
    }

    GW_ASSIGN_OR_RETURN(const uint64_t data_hash, FingerprintOf(*workload_.data, workload_.spec));
    SessionOptions session = cluster_;
    session.instance = RandomId();
    session.address = address;
    session.settings = SettingsOf(options_);
    session.settings.push_back(
        MakeSetting("--model", absl::StrCat(workload_.program.name(), " with fingerprint ",
                                            ToHex(workload_.fingerprint))));
    session.settings.push_back(MakeSetting("--loss", workload_.program.loss()));
    session.settings.push_back(MakeSetting("--shuffle_window", order_.window));
    session.settings.push_back(MakeSetting(
        "--data", absl::StrCat(Count(order_.rows, "row"), " with fingerprint ", ToHex(data_hash))));
    session.settings.push_back(MakeSetting("the number of steps", total_steps_));
    store_ = NewRemoteStore(std::move(session), std::move(contents), request_.interruption);
    return store_->Start();
  }

  absl::Status RunSteps(const Recipe& recipe) {
    executor_->ParametersChanged();
    // Only now, so that a trainer that is refused leaves the file of the one that runs alone.
    for (const std::string& path : Outputs(options_.metrics, request_.extra_metrics)) {
      GW_RETURN_IF_ERROR(Annotate(reporter_.AddMetricsFile(path), "--metrics"));
    }
    for (const std::string& note : workload_.notes) reporter_.Say("note: " + note);
    reporter_.Say(
        absl::StrCat("training ", workload_.program.name(), " on ", Count(order_.rows, "row"),
                     " for ", Count(total_steps_, "step"),
                     cluster_.endpoints.empty()
                         ? " in one process"
                         : absl::StrCat(" with ", Count(cluster_.endpoints.size(), "pserver"),
                                        " and ", Count(cluster_.trainers, "trainer"),
                                        relaxed_ ? ", in " + options_.mode + " mode" : "")));
    loop_ = std::make_unique<Loop>(Loop::Parts{request_, workload_, order_, recipe, *executor_,
                                               *store_, reporter_, total_steps_, max_rows_,
                                               relaxed_, !backend_->shares_host_memory()});
    GW_RETURN_IF_ERROR(loop_->Run());
    if (cluster_.trainer != 0) return absl::OkStatus();
    GW_ASSIGN_OR_RETURN(const TableSource tables, CountTables());
    // First, so that the weights outlive an error in the evaluation data.
    GW_RETURN_IF_ERROR(Save(tables));
    return loop_->Evaluate();
  }

  absl::StatusOr<TableSource> CountTables() {
    TableSource source{.scan = [this](const RowScan& scan) { return store_->ScanRows(scan); }};
    if (workload_.program.tables().empty()) return source;
    GW_ASSIGN_OR_RETURN(const auto by_pserver, store_->CountRows());
    std::vector<TableRecord> records;
    for (int i = 0; i < workload_.program.tables_size(); ++i) {
      records.push_back({workload_.program.tables(i).name()});
      source.rows.push_back(0);
      for (const std::vector<v1::TableCount>& counts : by_pserver) {
        records.back().counts.push_back(counts[i]);
        source.rows.back() += counts[i].rows();
      }
    }
    GW_RETURN_IF_ERROR(reporter_.Tables(total_steps_, records));
    return source;
  }

  absl::Status Save(const TableSource& tables) {
    std::vector<absl::Span<const float>> weights(workload_.program.parameters_size());
    for (size_t i = 0; i < weights.size(); ++i) weights[i] = executor_->parameter(i);
    for (const std::string& path : Outputs(options_.save, request_.extra_save)) {
      GW_RETURN_IF_ERROR(Annotate(SaveModel(workload_.to_save, weights, path, tables), "--save"));
      reporter_.Say("saved " + path);
    }
    return absl::OkStatus();
  }

  const TrainRequest& request_;
  const JobOptions& options_;
  const SessionOptions& cluster_;
  Workload& workload_;
  const BatchOrder order_;
  const int64_t total_steps_;
  const bool relaxed_;
  const int64_t max_rows_;
  Reporter reporter_;
  // Null unless batch normalization needs them.
  std::unique_ptr<Peers> peers_;
  std::unique_ptr<Backend> backend_;
  std::unique_ptr<Executor> executor_;
  std::unique_ptr<Loop> loop_;
  // Last, since it uses the executor's memory until it is gone.
  std::unique_ptr<ParameterStore> store_;
};

}  // namespace

absl::Status Train(TrainRequest request) {
  if (request.cluster.trainer != 0) request.options.eval_data = "none";
  Workload workload{std::move(request.program), request.data, request.eval_data};
  GW_RETURN_IF_ERROR(workload.Open(request.options, Workload::kTraining));
  return Trainer(request, workload).Run();
}

}  // namespace gradwire
