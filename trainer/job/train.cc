#include "trainer/job/train.h"

#include <sys/resource.h>

#include <algorithm>
#include <atomic>

#include "absl/strings/str_join.h"
#include "common/base/fingerprint.h"
#include "common/base/outcome.h"
#include "common/base/report.h"
#include "common/checkpoint/ownership.h"
#include "common/job/job_spec.h"
#include "common/optimizer/host_updater.h"
#include "common/plan/settings.h"
#include "trainer/client/system_runtime.h"
#include "trainer/job/agreement.h"
#include "trainer/job/device.h"
#include "trainer/job/peers.h"
#include "trainer/job/results.h"

namespace gradwire {
namespace {

// Evaluation is slow in batches that are much smaller.
constexpr int64_t kMinEvalRows = 64;

bool HasStatistics(const v1::Program& program) {
  return std::any_of(program.parameters().begin(), program.parameters().end(),
                     [](auto& parameter) { return parameter.role() == v1::Parameter::STATISTIC; });
}

int64_t TotalSteps(const JobOptions& options, int64_t steps_per_epoch) {
  if (options.steps && !options.epochs) return *options.steps;
  const int64_t epochs = std::min(options.epochs.value_or(1), INT64_MAX / 64 / steps_per_epoch);
  return std::min(options.steps.value_or(INT64_MAX), epochs * steps_per_epoch);
}

// What a trainer's process keeps from one view to the next.
struct Place {
  // Only the lead takes the checkpoint folder. A job that has been resized has had a lead before.
  absl::Status ClaimFolder(const JobOptions& options, bool resized) {
    if (folder_lock || options.checkpoint_dir.empty()) return absl::OkStatus();
    const auto claim = resized ? InheritCheckpointFolder : ClaimCheckpointFolder;
    GW_ASSIGN_OR_RETURN(folder_lock, claim(options.checkpoint_dir, cluster.endpoints));
    return absl::OkStatus();
  }

  SessionOptions cluster;
  std::optional<FolderLock> folder_lock;
  // While one of these is set, a signal does not abort the job. It is answered by a checkpoint, or
  // by leaving the job to the other trainers.
  std::atomic<bool> stops_gently = false;
  std::atomic<bool> has_company = false;
};

// Whether a trainer may come to write the job's results. In a job with slices any may take over.
bool MayLead(const JobOptions& options, const SessionOptions& cluster) {
  return cluster.rank() == 0 || options.slices.has_value();
}

class Trainer {
 public:
  Trainer(const TrainRequest& request, Place& place, Workload& workload,
          std::shared_ptr<Tracer> tracer)
      : request_(request),
        options_(request.options),
        place_(place),
        cluster_(place.cluster),
        workload_(workload),
        files_(MayLead(options_, cluster_) ? OutputFiles::Of(request) : OutputFiles()),
        order_{workload.data->size(), options_.batch_size, options_.shuffle, options_.seed,
               workload.data->window()},
        total_steps_(TotalSteps(options_, order_.steps_per_epoch())),
        sync_(options_.mode == "sync" || cluster_.endpoints.empty()),
        relaxed_(!sync_ && IsRelaxed(options_)),
        slice_rows_(PartOf(order_.SizeOf(1), 0, options_.slices.value_or(cluster_.trainers)).size),
        max_rows_(std::max(slice_rows_, workload.eval_data ? kMinEvalRows : 1)),
        reporter_(total_steps_),
        tracer_(std::move(tracer)),
        split_(tracer_.get(), cluster_.endpoints.empty()) {}

  absl::Status Run() {
    GW_ASSIGN_OR_RETURN(const Recipe recipe,
                        Recipe::Create(options_, workload_.program, total_steps_));
    // With slices, a trainer that is to leave must first rejoin, or it would take the job with it.
    if (!options_.slices) place_.stops_gently = false;
    GW_RETURN_IF_ERROR(Prepare());
    absl::Status status = Join(recipe);
    const bool late = !status.ok() && IsLatecomer(status);
    if (status.ok()) status = RunSteps(recipe);
    if (status.ok()) status = worker_->Finish();
    if (!status.ok() && worker_ != nullptr) worker_->Abort(status);
    // The loader may be waiting in the Worker, whose streams may be reading the loader's batches.
    if (loop_ != nullptr) loop_->StopLoading();
    if (OutcomeOf(status) == Outcome::kViewEnded) place_.cluster = worker_->NextCluster();
    if (OutcomeOf(status) == Outcome::kLeft) {
      // Freeing this process's memory must not delay the trainers that share its cores.
      setpriority(PRIO_PROCESS, 0, PRIO_MAX / 2);
      Say(absl::StrCat("left the job",
                       loop_ ? absl::StrCat(" after step ", worker_->counts().last_step) : ""));
      return absl::OkStatus();
    }
    if (late || OutcomeOf(status) == Outcome::kJobAlreadyFinished) {
      if (MayLead(options_, cluster_)) Say("the job has finished already");
      return absl::OkStatus();
    }
    GW_RETURN_IF_ERROR(status);
    if (early_stop_ && !IsSuspended()) early_stop_->Close();
    GW_RETURN_IF_ERROR(loop_->report_error());
    if (!IsSuspended()) return absl::OkStatus();
    return absl::CancelledError(absl::StrCat("stopped on request, with a checkpoint of step ",
                                             worker_->counts().last_step,
                                             "; the same command resumes"));
  }

  // False if the job was refused, or had finished before this trainer joined it.
  bool had_work() const { return had_work_; }

 private:
  // Prints a line about this trainer, whether it leads or not.
  void Say(const std::string& line) const {
    if (request_.progress != Progress::kNone) Print(line);
  }

  // Whether the trainers must compute the same bits, since they divide the slices in any way.
  bool TrainersShareSlices() const {
    return options_.slices && sync_ && !cluster_.endpoints.empty();
  }

  // Whether the job has stopped on request, with steps left for when it resumes.
  bool IsSuspended() const {
    return int64_t(worker_->counts().last_step) < total_steps_ && !worker_->has_ended_early();
  }

  // Whether this trainer could not join because the job had finished before it was started.
  bool IsLatecomer(const absl::Status& status) const {
    const bool alone =
        absl::IsDeadlineExceeded(status) || OutcomeOf(status) == Outcome::kPeerFailed;
    const CheckpointFolder* folder = worker_ ? worker_->folder() : nullptr;
    return alone && folder != nullptr && folder->Has(FinishedMark()).value_or(false);
  }

  std::string FinishedMark() const {
    uint64_t job = Fingerprint(options_.save);
    for (const v1::Setting& setting : settings_)
      job = Fingerprint(setting.SerializeAsString(), job);
    return CheckpointFolder::FinishedName(job);
  }

  // Whether this process runs the optimizer, as in a local job and in mode geo.
  bool UpdatesHere() const { return cluster_.endpoints.empty() || options_.mode == "geo"; }

  // Whether the updates run on the GPU, which leaves the host's weights stale until the job ends.
  bool UpdatesOnDevice() const {
    // Slices are added on the host.
    return UpdatesHere() && !backend_->shares_host_memory() && options_.slices.value_or(1) == 1;
  }

  Results results() {
    return {options_, files_, workload_, *executor_, *worker_, reporter_, UpdatesOnDevice()};
  }

  bool SharesGradients() const { return !UpdatesHere() && options_.transport == "auto"; }

  absl::Status Prepare() {
    const bool normalizes_globally =
        sync_ && options_.batch_norm == "global" && HasStatistics(workload_.program);
    if (normalizes_globally && options_.slices > 1) {
      return Invalid(
          "with --slices, batch normalization takes its statistics from each slice alone, "
          "which makes another model; ask for that with --batch_norm=local");
    }
    if (options_.early_stop && MayLead(options_, cluster_) && !workload_.eval_data)
      return Invalid("--early_stop needs --eval_data");
    GW_RETURN_IF_ERROR(files_.Check(workload_.program));
    ExecutorOptions executor{.max_rows = max_rows_,
                             .shares_gradients = SharesGradients(),
                             .profile = !files_.profile.empty()};
    executor.read_rows = [this](absl::Span<const RowQuery> queries, bool training) {
      // Evaluation is no part of a step.
      const TimeSplit::Phase phase = training ? TimeSplit::kCommunication : TimeSplit::kOutside;
      const TimeSplit::Scope scope(split_, phase, "rows", 0);
      return worker_->store().ReadRows(queries, training);
    };
    if (cluster_.trainers > 1 && normalizes_globally && !options_.slices) {
      peers_ = std::make_unique<Peers>(request_);
      executor.all_reduce = [this](absl::Span<double> sums) {
        const TimeSplit::Scope scope(split_, TimeSplit::kCommunication, "all_reduce",
                                     loop_->step());
        return peers_->AllReduce(sums, loop_->step());
      };
    }
    GW_ASSIGN_OR_RETURN(OpenedDevice device, OpenDevice(options_, request_.local_rank));
    Say("device: " + device.name);
    backend_ = std::move(device.backend);
    executor.updates_on_device = UpdatesOnDevice();
    GW_ASSIGN_OR_RETURN(executor_, workload_.Load(*backend_, std::move(executor), options_.seed,
                                                  MayLead(options_, cluster_)));
    return absl::OkStatus();
  }

  absl::Status Join(const Recipe& recipe) {
    if (peers_ == nullptr) return StartWorker(recipe, "");
    return peers_->Connect([&](const std::string& address) -> absl::StatusOr<Worker*> {
      GW_RETURN_IF_ERROR(StartWorker(recipe, address));
      return worker_.get();
    });
  }

  absl::Status StartWorker(const Recipe& recipe, const std::string& address) {
    JobAgreement agreement = DescribeJob(options_, workload_, *executor_, total_steps_);
    settings_ = agreement.settings;
    if (TrainersShareSlices())
      AgreeOnRounding(options_, workload_, *executor_, slice_rows_, agreement);
    place_.cluster.settings = std::move(agreement.settings);
    Worker::Setup setup{.options = options_,
                        .cluster = cluster_,
                        .job = std::move(agreement.manifest),
                        .total_steps = total_steps_,
                        .wants_to_stop = [this] { return loop_->WantsToStop(); },
                        .wants_to_leave = [this] { return loop_->WantsToLeave(); }};
    setup.cluster.address = address;
    setup.cluster.tracer = tracer_;
    setup.cluster.interruption = [this] {
      const bool leaves = place_.has_company && request_.wants_to_leave();
      return place_.stops_gently || leaves ? absl::OkStatus() : request_.interruption();
    };
    setup.cluster.before_joining = std::bind_front(&Trainer::BeforeJoining, this);
    TranspileOptions transpile = TranspileOptionsOf(options_, cluster_.endpoints.size());
    transpile.table_optimizers = recipe.tables();
    GW_ASSIGN_OR_RETURN(setup.contents.plan, Transpile(workload_.program, transpile));
    if (UpdatesOnDevice()) GW_RETURN_IF_ERROR(executor_->AwaitParameters());
    for (int i = 0; i < workload_.program.parameters_size(); ++i) {
      // A checkpoint reads the frozen tensors from the host.
      const bool frozen = workload_.program.parameters(i).role() == v1::Parameter::FROZEN;
      setup.contents.tensors.push_back(UpdatesOnDevice() && !frozen
                                           ? executor_->parameter_on_device(i)
                                           : executor_->parameter(i).data());
    }
    if (cluster_.rank() == 0) {
      GW_ASSIGN_OR_RETURN(setup.contents.rows, workload_.InitialRows());
    }
    if (const int threads = options_.threads.value_or(1); UpdatesHere())
      setup.updater = UpdatesOnDevice() ? backend_->NewUpdater(threads) : NewHostUpdater(threads);
    worker_ = std::make_unique<Worker>(std::move(setup), split_, SystemRuntime());
    return worker_->Start();
  }

  absl::Status BeforeJoining(const SessionOptions& next) {
    const uint32_t listed = next.roster.trainers_size();
    if (next.rank() && next.roster.epoch() > 0 && listed > 1) place_.has_company = true;
    if (next.rank() || next.trainer == kNoTrainerId || !TrainersShareSlices())
      return absl::OkStatus();
    // The job will wait for a newcomer's first step, but not for this. Newcomers get the lowest
    // free ids, so an id says more about the job's size than the flags of its start do.
    const uint32_t others = next.redirected ? listed : std::max(listed, next.trainer);
    return ReserveSums(*executor_, next.slices, others + 1, sums_);
  }

  absl::Status RunSteps(const Recipe& recipe) {
    if (!UpdatesOnDevice()) executor_->AllParametersChanged();
    const CheckpointFolder* folder = worker_->folder();
    place_.stops_gently = folder != nullptr;
    const wire::ClusterView& start = worker_->view();
    had_work_ = start.steps() == 0 || int64_t(start.steps()) < total_steps_;
    if (folder != nullptr) {
      // The model and the checkpoints may share a disk.
      GW_ASSIGN_OR_RETURN(const Descriptor room, worker_->checkpointer().ReserveRoom(
                                                     recipe.HyperparametersAt(1), total_steps_));
      GW_RETURN_IF_ERROR(CheckRoomToSave(workload_.program, files_.models));
    }
    if (worker_->leads()) {
      GW_RETURN_IF_ERROR(TakeLead(
          start.steps() > 0 || (relaxed_ && start.origin() != wire::ClusterView::ORIGIN_INITIAL)));
      Introduce();
    } else if (worker_->roster().epoch() > 0) {
      Say(absl::StrCat("joining as trainer ", worker_->id(), " after step ", start.steps()));
    }
    loop_ = std::make_unique<Loop>(
        Loop::Setup{request_, workload_, order_, recipe, *executor_, *worker_, reporter_, split_,
                    total_steps_, max_rows_, !backend_->shares_host_memory(),
                    !backend_->shares_host_memory() && !UpdatesOnDevice(), sums_, early_stop_});
    while (true) {
      place_.has_company = worker_->roster().trainers_size() > 1;
      GW_RETURN_IF_ERROR(loop_->Run());
      if (!worker_->has_paused()) break;
      GW_RETURN_IF_ERROR(Resume());
    }
    if (const std::optional<std::string> line = split_.Describe()) reporter_.Say(*line);
    absl::Status checkpoint = worker_->Conclude();
    checkpoint.Update(loop_->ReportHashes());
    if (IsSuspended()) return checkpoint;
    if (!worker_->leads()) return checkpoint.ok() ? results().Help(*loop_) : checkpoint;
    // A last checkpoint that cannot be written must not cost the model as well.
    checkpoint.Update(results().Write(*loop_, early_stop_, had_work_));
    GW_RETURN_IF_ERROR(checkpoint);
    if (folder == nullptr) return absl::OkStatus();
    folder->RemoveMarks();
    return folder->Touch(FinishedMark());
  }

  // Opens the lead's files. That waits until now, so that a trainer that is refused leaves the file
  // of the one that runs alone.
  absl::Status TakeLead(bool resumes) {
    GW_RETURN_IF_ERROR(place_.ClaimFolder(options_, worker_->roster().epoch() > 0));
    const uint64_t steps = worker_->counts().steps;
    for (const std::string& path : files_.metrics)
      GW_RETURN_IF_ERROR(Annotate(reporter_.AddMetricsFile(path, resumes), "--metrics"));
    if (!files_.tensorboard.empty()) {
      GW_ASSIGN_OR_RETURN(EventFile file, EventFile::Create(files_.tensorboard, steps));
      reporter_.AddEventFile(std::move(file));
    }
    reporter_.Begin(request_.progress, steps);
    if (!options_.early_stop) return absl::OkStatus();
    const EarlyStop::Setup setup{int64_t(steps),
                                 FingerprintOf(*workload_.eval_data, workload_.spec),
                                 [this] { return results().SaveBest(); }};
    GW_ASSIGN_OR_RETURN(early_stop_, EarlyStop::Open(options_, setup));
    return absl::OkStatus();
  }

  void Introduce() {
    for (const std::string& note : workload_.notes) reporter_.Say("note: " + note);
    if (cluster_.endpoints.empty() && options_.compression != "none")
      reporter_.Say("note: nothing is compressed in one process");
    const wire::Roster& roster = worker_->roster();
    reporter_.Say(
        absl::StrCat("training ", workload_.program.name(), " on ", Count(order_.rows, "row"),
                     " for ", Count(total_steps_, "step"),
                     cluster_.endpoints.empty()
                         ? " in one process"
                         : absl::StrCat(" with ", Count(roster.layout().pservers_size(), "pserver"),
                                        " and ", Count(roster.trainers_size(), "trainer"),
                                        sync_ ? "" : ", in " + options_.mode + " mode")));
    AdvertiseEndpoints();
    const wire::ClusterView& start = worker_->view();
    if (start.steps() == 0) return;
    reporter_.Say(absl::StrCat(
        "resuming after step ", start.steps(),
        start.origin() == wire::ClusterView::ORIGIN_CHECKPOINT ? ", from its checkpoint" : ""));
  }

  void AdvertiseEndpoints() {
    const std::string endpoints = absl::StrJoin(EndpointsOf(worker_->roster().layout()), ",");
    if (options_.slices && std::exchange(advertised_, endpoints) != endpoints)
      reporter_.Say("more trainers can join with --endpoints=" + endpoints);
  }

  absl::Status Resume() {
    const bool led = worker_->leads();
    // The last values may still be on their way to the device, and a relaxed job fetches new ones.
    GW_RETURN_IF_ERROR(executor_->AwaitParameters());
    const absl::Status resumed = worker_->Resume();
    GW_RETURN_IF_ERROR(loop_->ReportHashes());
    GW_RETURN_IF_ERROR(resumed);
    if (relaxed_) executor_->AllParametersChanged();
    if (!worker_->leads()) return absl::OkStatus();
    if (!led) GW_RETURN_IF_ERROR(TakeLead(true));
    if (!led) reporter_.Say("taking over the lead");
    AdvertiseEndpoints();
    const wire::Roster& roster = worker_->roster();
    return reporter_.Resize(worker_->counts().steps, roster.layout().pservers_size(),
                            roster.trainers_size());
  }

  const TrainRequest& request_;
  const JobOptions& options_;
  Place& place_;
  // As it was when this Trainer was made. The Worker has the present roster.
  const SessionOptions& cluster_;
  Workload& workload_;
  const OutputFiles files_;
  const BatchOrder order_;
  const int64_t total_steps_;
  // A local job is in mode sync, whatever its flags say.
  const bool sync_;
  const bool relaxed_;
  // The samples of the largest slice, and the most that a pass takes.
  const int64_t slice_rows_;
  const int64_t max_rows_;
  Reporter reporter_;
  // Null unless the job is traced.
  const std::shared_ptr<Tracer> tracer_;
  TimeSplit split_;
  BufferPool sums_{SharesGradients() ? BufferPool::kShareable : BufferPool::kPrivate};
  // Null unless batch normalization needs them.
  std::unique_ptr<Peers> peers_;
  std::unique_ptr<Backend> backend_;
  std::unique_ptr<Executor> executor_;
  std::optional<EarlyStop> early_stop_;
  std::unique_ptr<Loop> loop_;
  std::vector<v1::Setting> settings_;
  std::string advertised_;
  bool had_work_ = false;
  // It is last, since it uses the executor's memory until it is gone.
  std::unique_ptr<Worker> worker_;
};

}  // namespace

absl::Status Train(const TrainRequest& request) {
  Place place{request.cluster};
  const SessionOptions& cluster = place.cluster;
  if (cluster.rank() == 0) GW_RETURN_IF_ERROR(place.ClaimFolder(request.options, false));
  GW_ASSIGN_OR_RETURN(const TraceFile trace,
                      TraceFile::Open(request.options.trace, cluster.trainer,
                                      cluster.trainers + cluster.endpoints.size()));
  for (bool had_work = false;;) {
    const JobOptions& options = request.options;
    // Each view may need the initial values, which a trainer does not keep.
    Workload workload{request.program, request.data, request.eval_data};
    absl::Status status = workload.Open(options, Workload::kTraining);
    if (status.ok() && MayLead(options, cluster)) {
      status = workload.OpenEvalData(options);
    } else if (!status.ok() || options.mode != "sync" || !workload.OpenEvalData(options).ok()) {
      // Only the lead needs the evaluation data. The others help if they have it.
      workload.eval_data = nullptr;
    }
    if (status.ok()) {
      Trainer trainer(request, place, workload, trace.tracer());
      status = trainer.Run();
      had_work |= trainer.had_work();
      if (OutcomeOf(status) == Outcome::kViewEnded) {
        if (request.progress != Progress::kNone)
          Print(absl::StrCat("rejoining, because of ", status.message()));
        continue;
      }
    }
    // With no work there is nothing to trace, and an earlier run's file stays.
    if (had_work) status.Update(trace.Write());
    return status;
  }
}

}  // namespace gradwire
