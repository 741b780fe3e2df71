#include "trainer/job/train.h"

#include <algorithm>
#include <cmath>

#include "common/base/clock.h"
#include "common/base/fingerprint.h"
#include "common/base/machine.h"
#include "common/base/random.h"
#include "common/base/report.h"
#include "trainer/client/local_store.h"
#include "trainer/client/remote_store.h"
#include "trainer/data/batches.h"
#include "trainer/job/batch_loader.h"
#include "trainer/job/device.h"
#include "trainer/job/evaluation.h"
#include "trainer/job/job_flags.h"
#include "trainer/job/peers.h"
#include "trainer/job/recipe.h"
#include "trainer/job/workload.h"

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
        max_rows_(std::max(PartOf(order_.SizeOf(1), cluster_.trainer, cluster_.trainers).size,
                           workload.eval_data ? kMinEvalRows : 1)),
        reporter_(cluster_.trainer == 0 ? request_.progress : Progress::kNone, total_steps_) {}

  absl::Status Run() {
    GW_RETURN_IF_ERROR(Prepare());
    absl::Status status = Join();
    if (status.ok()) status = RunSteps();
    if (status.ok()) return store_->Finish();
    if (store_ != nullptr) store_->Abort(status);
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
    if (cluster_.trainers > 1 && options_.batch_norm == "global" &&
        HasStatistics(workload_.program)) {
      peers_ = std::make_unique<Peers>(request_);
      executor.all_reduce = [this](absl::Span<double> sums) {
        return peers_->AllReduce(sums, step_);
      };
    }
    GW_ASSIGN_OR_RETURN(OpenedDevice device, OpenDevice(options_, request_.local_rank));
    if (request_.progress != Progress::kNone) Print("device: " + device.name);
    backend_ = std::move(device.backend);
    GW_ASSIGN_OR_RETURN(executor_, workload_.Load(*backend_, std::move(executor), options_.seed,
                                                  cluster_.trainer == 0));
    return absl::OkStatus();
  }

  absl::Status Join() {
    if (peers_ == nullptr) return StartStore("");
    return peers_->Connect(
        [this](const std::string& address) -> absl::StatusOr<std::vector<std::string>> {
          GW_RETURN_IF_ERROR(StartStore(address));
          return store_->Addresses();
        });
  }

  absl::Status StartStore(const std::string& address) {
    const int pservers = std::max<int>(1, cluster_.endpoints.size());
    GW_ASSIGN_OR_RETURN(v1::Plan plan,
                        Transpile(workload_.program, TranspileOptionsOf(options_, pservers)));
    std::vector<float*> tensors(workload_.program.parameters_size());
    for (size_t i = 0; i < tensors.size(); ++i) tensors[i] = executor_->parameter(i).data();
    if (cluster_.endpoints.empty()) {
      store_ = NewLocalStore(plan.trainer(), tensors, options_.threads.value_or(1));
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
    store_ = NewRemoteStore(std::move(session), std::move(plan), tensors, request_.interruption);
    return store_->Start();
  }

  absl::Status RunSteps() {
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
                                        " and ", Count(cluster_.trainers, "trainer"))));
    GW_ASSIGN_OR_RETURN(
        loader_, BatchLoader::Start(*executor_, workload_.spec, *workload_.data, total_steps_,
                                    std::bind_front(&Trainer::Choose, this)));
    while (step_ < total_steps_) {
      ++step_;
      GW_RETURN_IF_ERROR(RunStep());
      if (step_ < total_steps_ && step_ % order_.steps_per_epoch() == 0)
        GW_RETURN_IF_ERROR(Evaluate());
    }
    // First, so that the weights outlive an error in the evaluation data.
    GW_RETURN_IF_ERROR(Save());
    return Evaluate();
  }

  // On the loader's thread.
  void Choose(int64_t index, Batch& batch) const {
    const int64_t step = index + 1, size = order_.SizeOf(step);
    const BatchPart part = PartOf(size, cluster_.trainer, cluster_.trainers);
    batch.step = {RandomAt(~options_.seed, step), part.first, part.size, size};
    batch.rows.resize(part.size);
    for (int64_t i = 0; i < part.size; ++i) batch.rows[i] = order_.RowOf(step, part.first + i);
  }

  // Trainer 0 always has samples, and its statistics win.
  bool Pushes(int parameter) const {
    return executor_->Contributes(parameter) &&
           (cluster_.trainer == 0 ||
            workload_.program.parameters(parameter).role() != v1::Parameter::STATISTIC);
  }

  absl::Status RunStep() {
    const double start = MonotonicSeconds();
    GW_ASSIGN_OR_RETURN(const Batch* batch, loader_->Next());
    GW_ASSIGN_OR_RETURN(const Executor::Result result,
                        executor_->Forward(*batch, Executor::kTrain));
    if (!std::isfinite(result.loss_sum)) {
      return Invalid("the loss is NaN or infinite at step ", step_,
                     "; check the data, or lower --lr");
    }
    // The loss is scaled by the global batch, so the trainers' gradients need only be added.
    v1::Commit commit;
    commit.set_weight(1);
    commit.set_samples(batch->step.rows);
    commit.set_loss_sum(result.loss_sum);
    const float lr = RateAt(options_, step_, total_steps_);
    *commit.mutable_hyperparameters() = HyperparametersOf(options_, lr);
    for (int i = 0; i < workload_.program.parameters_size(); ++i) {
      if (!Pushes(i)) commit.add_absent(i);
    }
    store_->Commit(std::move(commit));
    GW_RETURN_IF_ERROR(executor_->Backward([&](int tensor, const float* values) {
      if (Pushes(tensor)) store_->Push(tensor, values);
    }));
    ParameterStore::OnBlock upload;
    if (!backend_->shares_host_memory()) {
      upload = [this](const v1::Block& block) {
        executor_->ParameterChanged(block.tensor(), block.offset(), block.size());
      };
    }
    GW_ASSIGN_OR_RETURN(const v1::StepTotals totals, store_->AwaitStep(upload));
    return reporter_.Step({.step = step_,
                           .epoch = order_.EpochOf(step_) + 1,
                           .loss = static_cast<float>(totals.loss_sum() / totals.samples()),
                           .lr = lr,
                           .samples = static_cast<int64_t>(totals.samples()),
                           .seconds = MonotonicSeconds() - start});
  }

  absl::Status Evaluate() {
    if (!workload_.eval_data) return absl::OkStatus();
    const absl::StatusOr<Scores> scores =
        Inference{*executor_, workload_.spec, *workload_.eval_data, max_rows_,
                  request_.interruption}
            .Evaluate();
    if (absl::IsCancelled(scores.status())) return scores.status();
    if (!scores.ok()) return Annotate(scores.status(), "evaluation data");
    return reporter_.Eval({step_, step_ == 0 ? 0 : order_.EpochOf(step_) + 1, *scores});
  }

  absl::Status Save() {
    std::vector<absl::Span<const float>> weights(workload_.program.parameters_size());
    for (size_t i = 0; i < weights.size(); ++i) weights[i] = executor_->parameter(i);
    for (const std::string& path : Outputs(options_.save, request_.extra_save)) {
      GW_RETURN_IF_ERROR(Annotate(SaveModel(workload_.to_save, weights, path), "--save"));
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
  const int64_t max_rows_;
  // The one under way, or done last.
  int64_t step_ = 0;
  Reporter reporter_;
  // Null unless batch normalization needs them.
  std::unique_ptr<Peers> peers_;
  std::unique_ptr<Backend> backend_;
  std::unique_ptr<Executor> executor_;
  std::unique_ptr<BatchLoader> loader_;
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
