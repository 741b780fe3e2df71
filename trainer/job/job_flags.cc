#include "trainer/job/job_flags.h"

#include <charconv>

#include "absl/strings/match.h"
#include "common/plan/limits.h"
#include "trainer/job/recipe.h"
#include "trainer/models/models.h"

namespace gradwire {

void AddJobFlags(FlagSet& flags, JobOptions& o) {
  flags.BeginSection(kJobSection);
  flags.Add("model", &o.model, "mlp, lenet, wide_mlp, or a .textproto file that holds a Program.");
  flags.Add(
      "data", &o.data,
      "A folder of MNIST-style IDX files, gzipped or not; one IDX file of images; or synthetic.");
  flags.Add(
      "eval_data", &o.eval_data,
      "The same, evaluated after each epoch and at the end, or none. By default the t10k files "
      "in the --data folder.");
  flags.Add("batch_size", &o.batch_size, "The global batch, which the trainers divide.");
  flags.Add("steps", &o.steps, "Stop after this many steps.");
  flags.Add("epochs", &o.epochs, "Stop after this many passes over the data. With neither, 1.");
  flags.Add("seed", &o.seed, "Decides the initial weights and the order of the rows.");
  flags.Add("shuffle", &o.shuffle, "Shuffle the rows anew in each epoch.");
  flags.Add("loss", &o.loss, "cross_entropy; the mean over the global batch.");
  flags.Add("optimizer", &o.optimizer, "sgd, adam, adamw or adagrad, with PyTorch's formulas.");
  flags.Add("lr", &o.lr, "The learning rate. [0.001 for adam and adamw, else 0.01]");
  flags.Add("momentum", &o.momentum, "SGD's momentum.");
  flags.Add("nesterov", &o.nesterov, "Use Nesterov's momentum.");
  flags.Add("weight_decay", &o.weight_decay, "As in PyTorch, but 0 by default for adamw too.");
  flags.Add("clip_norm", &o.clip_norm, "Clip the merged gradient to this global norm; 0 does not.");
  flags.Add("lr_schedule", &o.lr_schedule,
            "constant, piecewise, or cosine, which falls toward 0 over the job.");
  flags.Add("lr_milestones", &o.lr_milestones,
            "For piecewise: the steps after which the rate is multiplied by --lr_gamma.");
  flags.Add("lr_gamma", &o.lr_gamma, "For piecewise: the factor at each milestone.");
  flags.Add("warmup_steps", &o.warmup_steps, "The rate grows linearly over this many steps.");
  flags.Add("mode", &o.mode, "sync: each step waits for every trainer.");
  flags.Add("device", &o.device, "auto or cpu.");
  flags.Add("backend", &o.backend, "onednn, or reference for slow, plain loops.");
  flags.Add(
      "threads", &o.threads,
      "Compute threads of each trainer. By default OMP_NUM_THREADS, or else the cores, shared "
      "among the trainers if all endpoints are loopback.");
  flags.Add("transport", &o.transport, "auto or tcp; both mean gRPC over TCP.");
  flags.Add("compression", &o.compression, "none.");
  flags.Add("block_bytes", &o.block_bytes, "Tensors are cut into blocks of at most this size.");
  flags.Add("placement", &o.placement,
            "How blocks get their pservers: balanced, round_robin or hash.");
  flags.Add("metrics", &o.metrics, "A JSON Lines file for each step's and evaluation's figures.");
  flags.Add("save", &o.save, "A .safetensors file for the final weights.");
}

absl::Status ValidateJobOptions(const JobOptions& o, JobNeeds needs) {
  constexpr int64_t kMaxCount = int64_t{1} << 40;
  GW_RETURN_IF_ERROR(CheckRange("batch_size", o.batch_size, 1, kMaxCount));
  GW_RETURN_IF_ERROR(CheckRange("steps", o.steps.value_or(0), 0, kMaxCount));
  GW_RETURN_IF_ERROR(CheckRange("epochs", o.epochs.value_or(0), 0, kMaxCount));
  GW_RETURN_IF_ERROR(CheckRange("threads", o.threads.value_or(1), 1, 1024));
  GW_RETURN_IF_ERROR(CheckRange("block_bytes", o.block_bytes, sizeof(float), kMaxBlockBytes));
  GW_RETURN_IF_ERROR(CheckChoice("loss", o.loss, {"cross_entropy"}));
  GW_RETURN_IF_ERROR(CheckChoice("mode", o.mode, {"sync"}));
  GW_RETURN_IF_ERROR(CheckChoice("device", o.device, {"auto", "cpu"}));
  GW_RETURN_IF_ERROR(CheckChoice("backend", o.backend, {"onednn", "reference"}));
  GW_RETURN_IF_ERROR(CheckChoice("transport", o.transport, {"auto", "tcp"}));
  GW_RETURN_IF_ERROR(CheckChoice("compression", o.compression, {"none"}));
  GW_RETURN_IF_ERROR(CheckChoice("placement", o.placement, {"balanced", "round_robin", "hash"}));
  GW_RETURN_IF_ERROR(ValidateRecipe(o));
  if (!o.save.empty() && !absl::EndsWithIgnoreCase(o.save, ".safetensors")) {
    return Invalid("--save=", o.save, " must end in .safetensors");
  }
  if (needs.model || !o.model.empty()) GW_RETURN_IF_ERROR(CheckModelFlag(o.model));
  if (needs.data && o.data.empty()) {
    return Invalid("--data is required; use a folder of IDX files, or synthetic");
  }
  return absl::OkStatus();
}

TranspileOptions TranspileOptionsOf(const JobOptions& options, int pservers) {
  return {pservers, options.block_bytes,
          options.placement == "hash"          ? Placement::kHash
          : options.placement == "round_robin" ? Placement::kRoundRobin
                                               : Placement::kBalanced};
}

std::vector<v1::Setting> SettingsOf(const JobOptions& o) {
  return {MakeSetting("--batch_size", o.batch_size),
          MakeSetting("--seed", o.seed),
          MakeSetting("--shuffle", o.shuffle ? "true" : "false"),
          MakeSetting("--loss", o.loss),
          MakeSetting("--optimizer", o.optimizer),
          MakeSetting("--lr", FormatFloat(BaseRate(o))),
          MakeSetting("--lr_schedule", o.lr_schedule),
          MakeSetting("--lr_milestones", absl::StrJoin(o.lr_milestones, ",")),
          MakeSetting("--lr_gamma", FormatFloat(o.lr_gamma)),
          MakeSetting("--warmup_steps", o.warmup_steps),
          MakeSetting("--momentum", FormatFloat(o.momentum)),
          MakeSetting("--nesterov", o.nesterov ? "true" : "false"),
          MakeSetting("--weight_decay", FormatFloat(o.weight_decay)),
          MakeSetting("--clip_norm", FormatFloat(o.clip_norm)),
          MakeSetting("--block_bytes", o.block_bytes),
          MakeSetting("--placement", o.placement)};
}

v1::Setting MakeSetting(const std::string& name, const absl::AlphaNum& value) {
  v1::Setting setting;
  setting.set_name(name);
  setting.set_value(std::string(value.Piece()));
  return setting;
}

std::string FormatFloat(float value) {
  char text[32];
  return {text, std::to_chars(text, text + sizeof text, value).ptr};
}

}  // namespace gradwire
