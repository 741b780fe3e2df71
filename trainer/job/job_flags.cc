#include "trainer/job/job_flags.h"

#include "common/base/environment.h"
#include "common/base/machine.h"
#include "trainer/job/device.h"
#include "trainer/job/output_paths.h"
#include "trainer/job/recipe.h"
#include "trainer/job/table_flags.h"
#include "trainer/models/models.h"
#include "trainer/ops/compile.h"

namespace gradwire {
namespace {

// Refuses what would make a sync job's bits depend on its trainers.
absl::Status ValidateSlices(const JobOptions& o) {
  if (!o.slices) return absl::OkStatus();
  if (*o.slices > o.batch_size)
    return Invalid("--slices=", *o.slices, " is more than the --batch_size of ", o.batch_size);
  if (o.mode != "sync") return absl::OkStatus();
  if (o.compression != "none") {
    return Invalid(
        "--slices cannot keep its bits with --compression, which rounds each trainer's "
        "sum of its own slices");
  }
  if (o.deterministic) return absl::OkStatus();
  return Invalid("--slices cannot keep its bits with --deterministic=false");
}

}  // namespace

absl::Status ValidateJobOptions(const JobOptions& o, JobNeeds needs) {
  GW_RETURN_IF_ERROR(CheckJobOptions(o, needs.pservers));
  if (const absl::Status known = ParseLoss(o.loss).status(); !o.loss.empty() && !known.ok()) {
    return Invalid("--loss=", known.message());
  }
  if (o.separator.size() > 1 && o.separator != "\\t")
    return Invalid("--separator must be one character, not ", o.separator);
  if (o.eval_data == "-") return Invalid("--eval_data cannot be standard input");
  if (o.data == "-" && needs.pservers > 0)
    return Invalid("--data=- is for one process, since every trainer needs all of the data");
  if (o.early_stop && o.mode != "sync")
    return Invalid(
        "--early_stop needs --mode=sync, where all trainers have one model at each step");
  GW_RETURN_IF_ERROR(ValidateDevice(o));
  GW_RETURN_IF_ERROR(ValidateSlices(o));
  GW_RETURN_IF_ERROR(ParsePrecision(o.precision).status());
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

bool HasFixedBits(const JobOptions& options) { return options.slices && options.mode == "sync"; }

int DefaultThreads(int processes) {
  const char* text = std::getenv(env::kThreads);
  if (const int threads = text ? std::atoi(text) : 0; threads > 0) return std::min(threads, 1024);
  return std::max(1, UsableCores() / processes);
}

}  // namespace gradwire
