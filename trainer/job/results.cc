#include "trainer/job/results.h"

#include "common/base/file.h"

namespace gradwire {

OutputFiles OutputFiles::Of(const TrainRequest& request) {
  const JobOptions& options = request.options;
  OutputFiles files{{options.save, request.extra_save},
                    {options.metrics, request.extra_metrics},
                    options.profile,
                    options.tensorboard};
  std::erase(files.models, "");
  std::erase(files.metrics, "");
  return files;
}

absl::Status OutputFiles::Check(const v1::Program& program) const {
  GW_RETURN_IF_ERROR(CheckRoomToSave(program, models));
  for (const std::string& path : metrics)
    GW_RETURN_IF_ERROR(Annotate(CheckWritable(path), "--metrics"));
  if (!profile.empty()) GW_RETURN_IF_ERROR(Annotate(CheckWritable(profile), "--profile"));
  if (tensorboard.empty()) return absl::OkStatus();
  return Annotate(CheckWritable(tensorboard + "/events"), "--tensorboard");
}

absl::StatusOr<ModelWriter> Results::NewModelWriter() const {
  GW_RETURN_IF_ERROR(updates_on_device ? executor.DownloadParameters()
                                       : executor.AwaitParameters());
  return ModelWriter::Create(workload, executor, worker);
}

absl::Status Results::SaveBest() const {
  GW_ASSIGN_OR_RETURN(const ModelWriter writer, NewModelWriter());
  for (const std::string& path : files.models) GW_RETURN_IF_ERROR(writer.Save(path));
  return absl::OkStatus();
}

absl::Status Results::ReportBest(const EarlyStop& early_stop) const {
  const int64_t step = early_stop.best_step();
  GW_RETURN_IF_ERROR(reporter.Best(step, early_stop.best_loss(), worker.counts().steps));
  GW_RETURN_IF_ERROR(early_stop.CheckSavedModel());
  for (const std::string& path : files.models)
    reporter.Say(absl::StrCat("saved ", path, " as it was after step ", step));
  return absl::OkStatus();
}

absl::Status Results::Help(Loop& loop) const {
  if (!workload.eval_data || !worker.merges_gradients() || worker.has_ended_early())
    return absl::OkStatus();
  GW_RETURN_IF_ERROR(executor.AwaitParameters());
  GW_RETURN_IF_ERROR(worker.FetchExactWeights());
  return loop.Evaluate();
}

absl::Status Results::Write(Loop& loop, const std::optional<EarlyStop>& early_stop,
                            bool had_work) const {
  const int64_t steps = worker.counts().last_step;
  GW_ASSIGN_OR_RETURN(const ModelWriter writer, NewModelWriter());
  GW_RETURN_IF_ERROR(worker.FetchExactWeights());
  if (!writer.tables().empty()) GW_RETURN_IF_ERROR(reporter.Tables(steps, writer.tables()));
  // First, so that the weights outlive an error in the evaluation data.
  for (const std::string& path : early_stop ? std::vector<std::string>() : files.models) {
    GW_RETURN_IF_ERROR(writer.Save(path));
    reporter.Say("saved " + path);
  }
  if (const std::string profile = had_work && !files.profile.empty() ? executor.Profile() : "";
      !profile.empty()) {
    GW_RETURN_IF_ERROR(Annotate(WriteFileAtomically(files.profile, {profile}), "--profile"));
  }
  // Replicas compare the hash.
  if (!files.metrics.empty() || options.replicas > 1) {
    GW_RETURN_IF_ERROR(worker.checkpointer().HashLastState(steps));
    GW_RETURN_IF_ERROR(loop.ReportHashes());
  }
  if (!worker.has_ended_early()) GW_RETURN_IF_ERROR(loop.Evaluate());
  if (early_stop) GW_RETURN_IF_ERROR(ReportBest(*early_stop));
  return reporter.Sync();
}

}  // namespace gradwire
