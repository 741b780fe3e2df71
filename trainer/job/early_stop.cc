#include "trainer/job/early_stop.h"

#include <algorithm>
#include <cmath>
#include <filesystem>

#include "absl/strings/numbers.h"
#include "absl/strings/str_split.h"
#include "common/base/file.h"
#include "common/base/fingerprint.h"
#include "common/base/report.h"
#include "common/job/job_spec.h"

namespace gradwire {
namespace {

// It is 0 for anything but a file that can be read.
uint64_t FingerprintOfFile(const std::string& path) {
  if (std::error_code ignored; !std::filesystem::is_regular_file(path, ignored)) return 0;
  const absl::StatusOr<MappedFile> file = MapFile(path);
  return file.ok() ? Fingerprint(file->bytes) : 0;
}

}  // namespace

absl::StatusOr<EarlyStop> EarlyStop::Open(const JobOptions& options, Setup setup) {
  EarlyStop record;
  record.setup_ = std::move(setup);
  record.patience_ = options.early_stop.value_or(0);
  record.model_path_ = options.save;
  record.outlives_job_ = !options.checkpoint_dir.empty();
  record.path_ = record.outlives_job_   ? options.checkpoint_dir + "/evaluations"
                 : options.save.empty() ? ""
                                        : options.save + ".evaluations";
  std::error_code ignored;
  // What a job at its start finds there is another's.
  if (record.setup_.steps == 0) std::filesystem::remove(record.path_, ignored);
  if (!std::filesystem::exists(record.path_, ignored)) return record;
  if (const absl::Status read = record.Read(); !read.ok())
    return Refused(read.message(), "; remove that file for --early_stop to begin afresh");
  return record;
}

// Each line has a step, its loss, and the fingerprints of the data and of the saved model.
absl::Status EarlyStop::Read() {
  GW_ASSIGN_OR_RETURN(const std::string text, ReadFile(path_));
  for (const absl::string_view line : absl::StrSplit(text, '\n', absl::SkipWhitespace())) {
    const std::vector<absl::string_view> words = absl::StrSplit(line, ' ');
    int64_t step = 0;
    Evaluation evaluation;
    if (words.size() != 4 || !absl::SimpleAtoi(words[0], &step) ||
        !absl::SimpleAtof(words[1], &evaluation.loss) || std::isnan(evaluation.loss) ||
        !absl::SimpleHexAtoi(words[3], &evaluation.model)) {
      return Invalid(path_, " is damaged at '", Printable(line), "'");
    }
    if (words[2] != ToHex(setup_.data))
      return Invalid(path_, " has the losses of other --eval_data");
    if (step <= setup_.steps) evaluations_[step] = evaluation;
  }
  return absl::OkStatus();
}

EarlyStop::Evaluations::const_iterator EarlyStop::FindBest() const {
  return std::ranges::min_element(evaluations_, {}, [](auto& each) { return each.second.loss; });
}

absl::Status EarlyStop::Add(int64_t step, float loss) {
  evaluations_[step] = {std::isnan(loss) ? INFINITY : loss};
  // The model comes first. After a crash between the two, this evaluation is made again.
  if (best_step() == step) {
    GW_RETURN_IF_ERROR(setup_.save());
    evaluations_[step].model = FingerprintOfFile(model_path_);
  }
  std::string text;
  for (const auto& [each_step, each] : evaluations_) {
    absl::StrAppend(&text, each_step, " ", FormatFloat(each.loss), " ", ToHex(setup_.data), " ",
                    ToHex(each.model), "\n");
  }
  return path_.empty() ? absl::OkStatus() : WriteFileAtomically(path_, {text});
}

bool EarlyStop::HasRunOutOfPatience() const {
  return std::distance(FindBest(), evaluations_.end()) > patience_;
}

absl::Status EarlyStop::CheckSavedModel() const {
  const uint64_t saved = FindBest()->second.model;
  if (model_path_.empty() || (saved != 0 && FingerprintOfFile(model_path_) == saved))
    return absl::OkStatus();
  return Refused(
      "--save: the best model was that of step ", best_step(), ", but ", model_path_,
      " is not the file that was saved then. To make it again, run the job with --steps=",
      best_step(), " and a new --checkpoint_dir");
}

void EarlyStop::Close() const {
  if (std::error_code ignored; !outlives_job_) std::filesystem::remove(path_, ignored);
}

}  // namespace gradwire
