#include "trainer/job/job_flags.h"

#include <charconv>

#include "common/base/environment.h"
#include "common/base/machine.h"
#include "common/plan/codec.h"
#include "common/plan/limits.h"
#include "common/transport/frame.h"
#include "trainer/data/records.h"
#include "trainer/job/device.h"
#include "trainer/job/output_paths.h"
#include "trainer/job/recipe.h"
#include "trainer/job/table_flags.h"
#include "trainer/models/models.h"
#include "trainer/ops/compile.h"

namespace gradwire {

void AddInferenceFlags(FlagSet& flags, JobOptions& o) {
  flags.Add("model", &o.model,
            "mlp, lenet, wide_mlp, se_resnext50, word2vec, logistic, deepfm; an .onnx or "
            ".textproto file; or a .safetensors file that --save wrote.");
  flags.Add("data", &o.data,
            "A file or a glob of .npz, .npy, CSV, TSV, IDX, CIFAR, libsvm, Criteo's TSV, slots or "
            "running text, gzipped or not; a folder of IDX, CIFAR or .npy files; or synthetic.");
  flags.Add("format", &o.format,
            "libsvm, criteo or slots. By default a saved model's own, or else, for a model with "
            "lists, what the first rows look like.");
  flags.Add(
      "dense_slots", &o.dense_slots,
      "The slots that hold numbers and not ids. By default those whose names begin with dense.");
  flags.Add(
      "label_column", &o.label_column,
      "The labels' columns, by name or from 0 (-1 is the last), or their array. By default "
      "the trained model's own, or the one named label, or else the last if no other could be.");
  flags.Add("ignore_columns", &o.ignore_columns,
            "The columns or slots to leave out, named likewise.");
  flags.Add("header", &o.header,
            "Whether a CSV file's first line of numbers only names its columns.");
  flags.Add("separator", &o.separator,
            "The character between a CSV file's fields, or \\t. By default what the first rows "
            "look like.");
  flags.Add("decimal", &o.decimal,
            "A point or a comma: what marks decimals in a CSV file, where that is doubtful.");
  flags.Add("ignore_layout", &o.ignore_layout,
            "Read the data as for a new model, and not by the columns, labels and scaling that the "
            "model was trained with.");
  flags.Add("loss", &o.loss,
            "cross_entropy, bce_with_logits or mse; the mean over the global batch. By default a "
            "saved model's own, or cross_entropy.");
  flags.Add("classes", &o.classes, "Of a built-in image model. [1000 for se_resnext50, else 10]");
  flags.Add("vocabulary_size", &o.vocabulary_size, "The most words that word2vec knows.");
  flags.Add("embedding_size", &o.embedding_size,
            "The width of a built-in model's embeddings. [16 for deepfm, 32 for word2vec]");
  flags.Add("tables", &o.tables,
            "Embeddings that become sparse tables on the pservers: names, modules or patterns, "
            "with commas.");
  flags.Add("init_from", &o.init_from,
            "A .safetensors or .onnx file with weights to start from, or the .index.json of "
            "sharded safetensors.");
  flags.Add("device", &o.device,
            "auto, cpu, cuda or cuda:N. With cuda, the trainers of a machine take its visible GPUs "
            "in turn. auto is cuda if there is a GPU, and else cpu.");
  flags.Add("precision", &o.precision,
            "float32 or bf16: the type of activations and of products' inputs. Weights, sums and "
            "optimizer state stay float32.");
  flags.Add(
      "deterministic", &o.deterministic,
      "On a GPU, use only convolutions that give the same bits in every run, and round little.");
  flags.Add("tf32", &o.tf32,
            "On a GPU, allow products with 10 bits of precision, which are faster.");
  flags.Add("gpu_memory_fraction", &o.gpu_memory_fraction,
            "The share of its GPU's memory that a trainer's tensors may take.");
  flags.Add("cuda_plugin", &o.cuda_plugin,
            "The CUDA back end. By default libgradwire_cuda.so, beside this program or on PATH.");
  flags.Add("backend", &o.backend, "On the CPU: onednn, or reference for slow, plain loops.");
  flags.Add(
      "threads", &o.threads,
      "Compute threads of each trainer. By default OMP_NUM_THREADS, or else the cores, shared "
      "among the trainers if all endpoints are loopback.");
  flags.Add("batch_size", &o.batch_size, "The global batch, which the trainers divide.");
}

void AddJobFlags(FlagSet& flags, JobOptions& o) {
  flags.BeginSection(kJobSection);
  AddInferenceFlags(flags, o);
  flags.Add("eval_data", &o.eval_data,
            "As --data, evaluated after each epoch and at the end, or none. By default the test "
            "files in the --data folder.");
  flags.Add("steps", &o.steps, "Stop after this many steps.");
  flags.Add("epochs", &o.epochs, "Stop after this many passes over the data. With neither, 1.");
  flags.Add("seed", &o.seed, "Decides the initial weights and the order of the rows.");
  flags.Add("shuffle", &o.shuffle, "Shuffle the rows anew in each epoch.");
  flags.Add("shuffle_window", &o.shuffle_window,
            "Stream text, and shuffle it within each run of this many rows. By default only text "
            "of more than 256 MiB is streamed.");
  flags.Add("init_except", &o.init_except,
            "Tensors that --init_from leaves alone: names, modules or patterns, with commas.");
  flags.Add("freeze", &o.freeze, "Tensors that stay as they start, named in the same way.");
  flags.Add("train", &o.train,
            "Tensors of an ONNX file to train although it does not say that they are trained, "
            "named in the same way.");
  flags.Add("batch_norm", &o.batch_norm,
            "global normalizes by the whole batch's statistics, and local by each trainer's own.");
  flags.Add("optimizer", &o.optimizer,
            "sgd, adam, adamw or adagrad, with PyTorch's formulas; or ftrl.");
  flags.Add("lr", &o.lr, "The learning rate. [0.001 for adam and adamw, else 0.01]");
  flags.Add("momentum", &o.momentum, "SGD's momentum.");
  flags.Add("nesterov", &o.nesterov, "Use Nesterov's momentum.");
  flags.Add("weight_decay", &o.weight_decay, "As in PyTorch, but 0 by default for adamw too.");
  flags.Add("ftrl_l1", &o.ftrl_l1, "FTRL's L1 penalty, which makes weights exactly 0.");
  flags.Add("ftrl_l2", &o.ftrl_l2, "FTRL's L2 penalty.");
  flags.Add("ftrl_beta", &o.ftrl_beta,
            "Added to the root of the squared gradients, by which FTRL divides.");
  flags.Add("clip_norm", &o.clip_norm, "Clip the merged gradient to this global norm; 0 does not.");
  flags.Add("lr_schedule", &o.lr_schedule,
            "constant, piecewise, or cosine, which falls toward 0 over the job.");
  flags.Add("lr_milestones", &o.lr_milestones,
            "For piecewise: the steps after which the rate is multiplied by --lr_gamma.");
  flags.Add("lr_gamma", &o.lr_gamma, "For piecewise: the factor at each milestone.");
  flags.Add("warmup_steps", &o.warmup_steps, "The rate grows linearly over this many steps.");
  AddTableFlags(flags, o);
  flags.Add("mode", &o.mode,
            "sync: each step waits for every trainer. async: each trainer's part of a batch is an "
            "update of its own, and nobody waits. ssp: the same, within --staleness.");
  flags.Add(
      "staleness", &o.staleness,
      "For ssp: how many steps a trainer may be ahead of the oldest part that is not done. [1]");
  flags.Add("transport", &o.transport,
            "auto shares memory between the processes of one machine, and tcp does not. "
            "[$GRADWIRE_TRANSPORT]");
  flags.Add("compression", &o.compression,
            "none; or fp16 or bf16, which round the gradients and weights that travel to half "
            "their size. [$GRADWIRE_COMPRESSION]");
  flags.Add("block_bytes", &o.block_bytes, "Tensors are cut into blocks of at most this size.");
  flags.Add("placement", &o.placement,
            "How blocks get their pservers: balanced, round_robin or hash.");
  flags.Add("metrics", &o.metrics, "A JSON Lines file for each step's and evaluation's figures.");
  flags.Add("tensorboard", &o.tensorboard,
            "A folder for TensorBoard's event files, with the loss, the rate and the throughput.");
  flags.Add("trace", &o.trace,
            "A JSON file for a timeline of all processes, for Perfetto. [$GRADWIRE_TRACE]");
  flags.Add("profile", &o.profile,
            "A JSON Lines file for the time of each of trainer 0's kernels. It slows a GPU down.");
  flags.Add("save", &o.save, "A .safetensors or .onnx file for the final model.");
}

absl::Status ValidateJobOptions(const JobOptions& o, JobNeeds needs) {
  constexpr int64_t kMaxCount = int64_t{1} << 40;
  GW_RETURN_IF_ERROR(CheckRange("batch_size", o.batch_size, 1, kMaxCount));
  GW_RETURN_IF_ERROR(CheckRange("steps", o.steps.value_or(0), 0, kMaxCount));
  GW_RETURN_IF_ERROR(CheckRange("epochs", o.epochs.value_or(0), 0, kMaxCount));
  GW_RETURN_IF_ERROR(CheckRange("threads", o.threads.value_or(1), 1, 1024));
  GW_RETURN_IF_ERROR(CheckRange("block_bytes", o.block_bytes, sizeof(float), kMaxBlockBytes));
  GW_RETURN_IF_ERROR(CheckRange("shuffle_window", o.shuffle_window.value_or(1), 1, kMaxCount));
  GW_RETURN_IF_ERROR(CheckRange("classes", o.classes.value_or(1), 1, INT32_MAX));
  GW_RETURN_IF_ERROR(CheckRange("vocabulary_size", o.vocabulary_size, 2, INT32_MAX));
  GW_RETURN_IF_ERROR(CheckRange("embedding_size", o.embedding_size.value_or(1), 1, kMaxRowWidth));
  GW_RETURN_IF_ERROR(CheckRange("staleness", o.staleness.value_or(0), 0, kMaxCount));
  if (const absl::Status known = ParseLoss(o.loss).status(); !o.loss.empty() && !known.ok()) {
    return Invalid("--loss=", known.message());
  }
  if (!o.format.empty())
    GW_RETURN_IF_ERROR(CheckChoice("format", o.format, {kLibsvm, kCriteo, kSlots}));
  if (!o.decimal.empty()) GW_RETURN_IF_ERROR(CheckChoice("decimal", o.decimal, {".", ","}));
  if (o.separator.size() > 1 && o.separator != "\\t")
    return Invalid("--separator must be one character, not ", o.separator);
  GW_RETURN_IF_ERROR(CheckChoice("batch_norm", o.batch_norm, {"global", "local"}));
  GW_RETURN_IF_ERROR(CheckChoice("mode", o.mode, {"sync", "async", "ssp"}));
  if (o.staleness && o.mode != "ssp") return Invalid("--staleness is for --mode=ssp, not ", o.mode);
  GW_RETURN_IF_ERROR(ValidateDevice(o));
  GW_RETURN_IF_ERROR(ParsePrecision(o.precision).status());
  GW_RETURN_IF_ERROR(CheckChoice("backend", o.backend, {"onednn", "reference"}));
  GW_RETURN_IF_ERROR(ParseRoute(o.transport).status());
  GW_RETURN_IF_ERROR(ParseCompression(o.compression).status());
  GW_RETURN_IF_ERROR(CheckChoice("placement", o.placement, {"balanced", "round_robin", "hash"}));
  GW_RETURN_IF_ERROR(ValidateRecipe(o));
  GW_RETURN_IF_ERROR(ValidateTableFlags(o));
  if (!o.save.empty() && !HoldsWeights(o.save))
    return Invalid("--save=", o.save, " must end in .safetensors or .onnx");
  if (!o.init_from.empty() && !HoldsWeights(o.init_from) && !IsShardIndex(o.init_from))
    return Invalid("--init_from=", o.init_from, " must end in .safetensors, .index.json or .onnx");
  if (!o.train.empty() && !IsOnnx(o.model)) return Invalid("--train is only for an .onnx model");
  GW_RETURN_IF_ERROR(ValidateOutputPaths(o));
  if (o.init_from.empty() && !o.init_except.empty())
    return Invalid("--init_except needs --init_from");
  const bool embeds = o.model == "word2vec" || o.model == "deepfm";
  if (o.embedding_size && !embeds)
    return Invalid("--embedding_size is only for word2vec and deepfm");
  if (o.classes && (!IsBuiltIn(o.model) || embeds || o.model == "logistic")) {
    return Invalid("--classes is only for the built-in image models");
  }
  if (needs.model || !o.model.empty()) GW_RETURN_IF_ERROR(CheckModelFlag(o.model));
  if (needs.data && o.data.empty()) {
    return Invalid("--data is required; give a file, a glob, a folder, or synthetic");
  }
  return absl::OkStatus();
}

int DefaultThreads(int processes) {
  const char* text = std::getenv(env::kThreads);
  if (const int threads = text ? std::atoi(text) : 0; threads > 0) return std::min(threads, 1024);
  return std::max(1, UsableCores() / processes);
}

TranspileOptions TranspileOptionsOf(const JobOptions& options, int pservers) {
  return {.pservers = pservers,
          .block_bytes = options.block_bytes,
          .placement = options.placement == "hash"          ? Placement::kHash
                       : options.placement == "round_robin" ? Placement::kRoundRobin
                                                            : Placement::kBalanced,
          .seed = options.seed,
          .table_memory = uint64_t(ParseBytes("", options.table_memory, 1).value_or(0))};
}

std::vector<v1::Setting> SettingsOf(const JobOptions& o) {
  std::vector<v1::Setting> settings = {
      MakeSetting("--batch_size", o.batch_size),
      MakeSetting("--mode", o.mode),
      MakeSetting("--staleness", o.staleness.value_or(kDefaultStaleness)),
      MakeSetting("--seed", o.seed),
      MakeSetting("--shuffle", o.shuffle ? "true" : "false"),
      MakeSetting("--freeze", absl::StrJoin(o.freeze, ",")),
      MakeSetting("--batch_norm", o.batch_norm),
      MakeSetting("--precision", o.precision),
      MakeSetting("--ignore_columns", absl::StrJoin(o.ignore_columns, ",")),
      MakeSetting("--label_column", absl::StrJoin(o.label_column, ",")),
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
      MakeSetting("--placement", o.placement),
      MakeSetting("--compression", o.compression),
      MakeSetting("--ftrl_l1", FormatFloat(o.ftrl_l1)),
      MakeSetting("--ftrl_l2", FormatFloat(o.ftrl_l2)),
      MakeSetting("--ftrl_beta", FormatFloat(o.ftrl_beta))};
  for (const auto& [name, text] : TableFlagsOf(o))
    settings.push_back(MakeSetting("--" + name, text));
  return settings;
}

std::string FormatFloat(float value) {
  char text[32];
  return {text, std::to_chars(text, text + sizeof text, value).ptr};
}

}  // namespace gradwire
