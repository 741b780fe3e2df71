#include "trainer/job/train.h"

#include <algorithm>
#include <cmath>

#include "common/base/clock.h"
#include "common/base/fingerprint.h"
#include "common/base/machine.h"
#include "common/base/report.h"
#include "common/tensor/safetensors.h"
#include "trainer/backend/cpu/cpu_backend.h"
#include "trainer/backend/reference/reference_backend.h"
#include "trainer/client/local_store.h"
#include "trainer/client/remote_store.h"
#include "trainer/data/batches.h"
#include "trainer/job/batch_loader.h"
#include "trainer/job/job_flags.h"
#include "trainer/job/recipe.h"
#include "trainer/models/models.h"
#include "trainer/ops/initializer.h"
#include "trainer/ops/loss.h"

namespace gradwire {
namespace {

// Evaluation is slow in batches that are much smaller.
constexpr int64_t kMinEvalRows = 64;

// Replaces the request's model and data with those that its options name.
absl::Status OpenModelAndData(TrainRequest& request) {
  const JobOptions& options = request.options;
  if (!options.model.empty()) {
    GW_ASSIGN_OR_RETURN(request.program, LoadModel(options.model));
  }
  GW_ASSIGN_OR_RETURN(const Graph graph, ResolveGraph(request.program, 1));
  const SampleSpec spec = SampleSpecOf(graph);
  if (!options.data.empty()) {
    GW_ASSIGN_OR_RETURN(request.data, OpenData(options.data, Split::kTrain, spec));
  }
  if (request.cluster.trainer != 0 || options.eval_data == "none") {
    request.eval_data = nullptr;
  } else if (!options.eval_data.empty()) {
    GW_ASSIGN_OR_RETURN(request.eval_data, OpenData(options.eval_data, Split::kTest, spec));
  } else if (!options.data.empty()) {
    GW_ASSIGN_OR_RETURN(const auto beside, OpenDefaultTestData(options.data, spec));
    if (beside) request.eval_data = beside;
  }
  if (request.data->size() < 1) return Invalid("the training data has no rows");
  if (request.eval_data && request.eval_data->size() < 1) {
    return Invalid("the evaluation data has no rows");
  }
  return absl::OkStatus();
}

int64_t TotalSteps(const JobOptions& options, int64_t steps_per_epoch) {
  if (options.steps && !options.epochs) return *options.steps;
  const int64_t epochs = std::min(options.epochs.value_or(1), INT64_MAX / 64 / steps_per_epoch);
  return std::min(options.steps.value_or(INT64_MAX), epochs * steps_per_epoch);
}

class Trainer {
 public:
  explicit Trainer(TrainRequest request)
      : request_(std::move(request)),
        options_(request_.options),
        cluster_(request_.cluster),
        order_{request_.data->size(), options_.batch_size, options_.shuffle, options_.seed},
        total_steps_(TotalSteps(options_, order_.steps_per_epoch())),
        max_rows_(std::max(PartOf(order_.SizeOf(1), cluster_.trainer, cluster_.trainers).size,
                           request_.eval_data ? kMinEvalRows : 1)),
        reporter_(cluster_.trainer == 0 ? request_.progress : Progress::kNone, total_steps_) {}

  absl::Status Run() {
    GW_RETURN_IF_ERROR(Prepare());
    GW_RETURN_IF_ERROR(OpenStore());
    absl::Status status = RunSteps();
    if (status.ok()) return store_->Finish();
    store_->Abort(status);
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
    backend_ = options_.backend == "reference" ? NewReferenceBackend()
                                               : NewCpuBackend(options_.threads.value_or(1));
    GW_ASSIGN_OR_RETURN(executor_, Executor::Create(request_.program, *backend_, max_rows_));
    loader_ = std::make_unique<BatchLoader>(*executor_);
    for (int i = 0; cluster_.trainer == 0 && i < request_.program.parameters_size(); ++i) {
      Initialize(request_.program.parameters(i), options_.seed, executor_->parameter(i));
    }
    return absl::OkStatus();
  }

  absl::Status OpenStore() {
    const int pservers = std::max<int>(1, cluster_.endpoints.size());
    GW_ASSIGN_OR_RETURN(v1::Plan plan,
                        Transpile(request_.program, TranspileOptionsOf(options_, pservers)));
    std::vector<float*> tensors(request_.program.parameters_size());
    for (size_t i = 0; i < tensors.size(); ++i) tensors[i] = executor_->parameter(i).data();
    if (cluster_.endpoints.empty()) {
      store_ = NewLocalStore(plan.trainer(), tensors, options_.threads.value_or(1));
      return absl::OkStatus();
    }

    GW_ASSIGN_OR_RETURN(const uint64_t data_hash, loader_->FingerprintOf(*request_.data));
    const uint64_t model_hash = Fingerprint(request_.program.SerializeAsString());
    SessionOptions session = cluster_;
    session.instance = RandomId();
    session.settings = SettingsOf(options_);
    session.settings.push_back(MakeSetting(
        "--model", absl::StrCat(request_.program.name(), " with fingerprint ", ToHex(model_hash))));
    session.settings.push_back(MakeSetting(
        "--data", absl::StrCat(Count(order_.rows, "row"), " with fingerprint ", ToHex(data_hash))));
    session.settings.push_back(MakeSetting("the number of steps", total_steps_));
    store_ = NewRemoteStore(std::move(session), std::move(plan), tensors, request_.interruption);
    return absl::OkStatus();
  }

  absl::Status RunSteps() {
    GW_RETURN_IF_ERROR(store_->Start());
    executor_->ParametersChanged();
    // Only now, so that a trainer that is refused leaves the file of the one that runs alone.
    for (const std::string& path : Outputs(options_.metrics, request_.extra_metrics)) {
      GW_RETURN_IF_ERROR(Annotate(reporter_.AddMetricsFile(path), "--metrics"));
    }
    reporter_.Say(
        absl::StrCat("training ", request_.program.name(), " on ", Count(order_.rows, "row"),
                     " for ", Count(total_steps_, "step"),
                     cluster_.endpoints.empty()
                         ? " in one process"
                         : absl::StrCat(" with ", Count(cluster_.endpoints.size(), "pserver"),
                                        " and ", Count(cluster_.trainers, "trainer"))));
    for (int64_t step = 1; step <= total_steps_; ++step) {
      GW_RETURN_IF_ERROR(RunStep(step));
      if (step < total_steps_ && step % order_.steps_per_epoch() == 0) {
        GW_RETURN_IF_ERROR(Evaluate(step));
      }
    }
    // First, so that the weights outlive an error in the evaluation data.
    GW_RETURN_IF_ERROR(Save());
    return Evaluate(total_steps_);
  }

  absl::Status RunStep(int64_t step) {
    const double start = MonotonicSeconds();
    const BatchPart part = PartOf(order_.SizeOf(step), cluster_.trainer, cluster_.trainers);
    v1::Commit commit;
    commit.set_weight(1);
    commit.set_samples(part.size);
    const float lr = RateAt(options_, step, total_steps_);
    *commit.mutable_hyperparameters() = HyperparametersOf(options_, lr);
    if (part.size > 0) {
      GW_RETURN_IF_ERROR(Contribute(step, part, std::move(commit)));
    } else {
      for (int i = 0; i < request_.program.parameters_size(); ++i) commit.add_absent(i);
      store_->Commit(std::move(commit));
    }
    GW_ASSIGN_OR_RETURN(const v1::StepTotals totals, store_->AwaitStep());
    executor_->ParametersChanged();
    return reporter_.Step({.step = step,
                           .epoch = order_.EpochOf(step) + 1,
                           .loss = static_cast<float>(totals.loss_sum() / totals.samples()),
                           .lr = lr,
                           .samples = static_cast<int64_t>(totals.samples()),
                           .seconds = MonotonicSeconds() - start});
  }

  absl::Status Contribute(int64_t step, BatchPart part, v1::Commit commit) {
    const auto row_of = [&](int64_t i) { return order_.RowOf(step, part.first + i); };
    GW_ASSIGN_OR_RETURN(const auto labels, loader_->Load(*request_.data, part.size, row_of));
    GW_ASSIGN_OR_RETURN(const auto logits, executor_->Forward(part.size));
    // Scaled by the global batch here, the trainers' gradients need only be added.
    const LossTotals loss =
        CrossEntropy(logits, labels, 1.0 / order_.SizeOf(step), executor_->output_gradient());
    if (!std::isfinite(loss.loss_sum)) {
      return Invalid("the loss is NaN or infinite at step ", step,
                     "; check the data, or lower --lr");
    }
    commit.set_loss_sum(loss.loss_sum);
    for (const int unused : executor_->unused_parameters()) commit.add_absent(unused);
    store_->Commit(std::move(commit));
    return executor_->Backward(
        [&](int tensor, const float* gradient) { store_->Push(tensor, gradient); });
  }

  absl::Status Evaluate(int64_t step) {
    if (!request_.eval_data) return absl::OkStatus();
    const int64_t rows = request_.eval_data->size();
    LossTotals totals;
    for (int64_t first = 0; first < rows; first += max_rows_) {
      GW_RETURN_IF_ERROR(request_.interruption());
      const auto labels = loader_->Load(*request_.eval_data, std::min(max_rows_, rows - first),
                                        [first](int64_t i) { return first + i; });
      if (!labels.ok()) return Annotate(labels.status(), "evaluation data");
      GW_ASSIGN_OR_RETURN(const auto logits, executor_->Forward(labels->size()));
      const LossTotals batch = CrossEntropy(logits, *labels);
      totals.loss_sum += batch.loss_sum;
      totals.correct += batch.correct;
    }
    return reporter_.Eval({.step = step,
                           .epoch = step == 0 ? 0 : order_.EpochOf(step) + 1,
                           .loss = static_cast<float>(totals.loss_sum / rows),
                           .accuracy = static_cast<float>(1.0 * totals.correct / rows)});
  }

  absl::Status Save() {
    std::map<std::string, TensorView> tensors;
    for (int i = 0; i < request_.program.parameters_size(); ++i) {
      const v1::Parameter& parameter = request_.program.parameters(i);
      tensors[parameter.name()] = {{parameter.shape().begin(), parameter.shape().end()},
                                   executor_->parameter(i)};
    }
    for (const std::string& path : Outputs(options_.save, request_.extra_save)) {
      GW_RETURN_IF_ERROR(Annotate(WriteSafetensors(path, tensors), "--save"));
      reporter_.Say("saved " + path);
    }
    return absl::OkStatus();
  }

  const TrainRequest request_;
  const JobOptions& options_;
  const SessionOptions& cluster_;
  const BatchOrder order_;
  const int64_t total_steps_;
  const int64_t max_rows_;
  Reporter reporter_;
  std::unique_ptr<Backend> backend_;
  std::unique_ptr<Executor> executor_;
  std::unique_ptr<BatchLoader> loader_;
  // Last, since it uses the executor's memory until it is gone.
  std::unique_ptr<ParameterStore> store_;
};

}  // namespace

absl::Status Train(TrainRequest request) {
  GW_RETURN_IF_ERROR(OpenModelAndData(request));
  return Trainer(std::move(request)).Run();
}

}  // namespace gradwire
