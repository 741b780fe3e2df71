#include "trainer/job/agreement.h"

#include "common/base/fingerprint.h"
#include "common/base/report.h"
#include "common/plan/settings.h"
#include "trainer/job/recipe.h"
#include "trainer/job/trial_step.h"

namespace gradwire {
namespace {

std::string Describe(const DataSource& data, const SampleSpec& spec) {
  return absl::StrCat(Count(data.size(), "row"), " with fingerprint ",
                      ToHex(FingerprintOf(data, spec)));
}

}  // namespace

uint64_t FingerprintOf(const DataSource& data, const SampleSpec& spec) {
  if (const std::optional<uint64_t> own = data.fingerprint()) return *own;
  const int64_t count = std::min<int64_t>(64, data.size());
  const absl::StatusOr<Source> some = Materialize(data, spec, count, data.size() / count);
  // A bad row is named when training comes to it.
  return some.ok() ? (*some)->fingerprint().value_or(0) : 0;
}

JobAgreement DescribeJob(const JobOptions& options, const Workload& workload, Executor& executor,
                         int64_t total_steps) {
  const std::string optimizer = OptimizerName(options, workload.program);
  JobAgreement agreement = JobAgreement::Of(
      options, option::kTraining,
      {{"model",
        absl::StrCat(workload.program.name(), " with fingerprint ", ToHex(workload.fingerprint))},
       {"loss", workload.program.loss()},
       {"optimizer", optimizer},
       {"lr", FormatFloat(RateOf(options, workload.program, optimizer))},
       {"shuffle_window", absl::StrCat(workload.data->window())},
       {"data", Describe(*workload.data, workload.spec)}});
  agreement.Add("the number of steps", absl::StrCat(total_steps), option::kPeersOnly);
  const std::string layout = workload.to_save.data_layout().SerializeAsString();
  agreement.Add("the layout of the data", ToHex(Fingerprint(layout)), option::kPeersOnly);
  // Whoever takes over the lead must save a model too, and evaluate on the same data.
  if (options.slices) {
    agreement.Add("--save", options.save.empty() ? "" : "set", option::kPeersOnly);
    const DataSource* eval = workload.eval_data.get();
    agreement.Add("--eval_data", eval ? Describe(*eval, workload.spec) : "", option::kPeersOnly);
  }

  v1::Manifest& job = agreement.manifest;
  *job.mutable_program() = workload.to_save;
  *job.add_model() =
      MakeSetting("--model", "of the structure " + ToHex(workload.structure_fingerprint));
  uint64_t frozen = 0;
  for (int i = 0; i < workload.program.parameters_size(); ++i) {
    if (workload.program.parameters(i).role() == v1::Parameter::FROZEN)
      frozen = Fingerprint(AsBytes(executor.parameter(i)), frozen + i);
  }
  *job.add_model() = MakeSetting("what --freeze keeps", frozen == 0 ? "" : ToHex(frozen));
  return agreement;
}

void AgreeOnRounding(const JobOptions& options, const Workload& workload, Executor& executor,
                     int64_t rows, JobAgreement& agreement) {
  agreement.Add("--threads", absl::StrCat(options.threads.value_or(1)), option::kPeersOnly);
  executor.AllParametersChanged();
  agreement.Add("the rounding of a trial step, which also depends on the device and the processor,",
                ToHex(TrialStep(executor, workload, rows)), option::kPeersOnly);
}

}  // namespace gradwire
