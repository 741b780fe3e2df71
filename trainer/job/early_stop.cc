#include "trainer/job/early_stop.h"

#include <algorithm>
#include <cmath>
#include <filesystem>

#include "absl/strings/numbers.h"
#include "absl/strings/str_split.h"
#include "common/base/file.h"
#include "common/base/report.h"
#include "common/job/job_spec.h"

namespace gradwire {

absl::StatusOr<EarlyStop> EarlyStop::Open(const JobOptions& options, int64_t steps, Save save) {
  EarlyStop record;
  record.patience_ = options.early_stop.value_or(0);
  record.save_ = std::move(save);
  record.outlives_job_ = !options.checkpoint_dir.empty();
  record.path_ = record.outlives_job_   ? options.checkpoint_dir + "/evaluations"
                 : options.save.empty() ? ""
                                        : options.save + ".evaluations";
  std::error_code ignored;
  // What a job at its start finds there is another's.
  if (steps == 0) std::filesystem::remove(record.path_, ignored);
  if (!std::filesystem::exists(record.path_, ignored)) return record;
  GW_ASSIGN_OR_RETURN(const std::string text, ReadFile(record.path_));
  for (const absl::string_view line : absl::StrSplit(text, '\n', absl::SkipWhitespace())) {
    const std::pair<absl::string_view, absl::string_view> words = absl::StrSplit(line, ' ');
    int64_t step = 0;
    float loss = 0;
    if (!absl::SimpleAtoi(words.first, &step) || !absl::SimpleAtof(words.second, &loss) ||
        std::isnan(loss)) {
      return Invalid(record.path_, ": '", Printable(line),
                     "' is not a step and a loss; remove the ",
                     "file for --early_stop to begin afresh");
    }
    if (step <= steps) record.losses_[step] = loss;
  }
  return record;
}

EarlyStop::Losses::const_iterator EarlyStop::FindBest() const {
  return std::ranges::min_element(losses_, {}, &Losses::value_type::second);
}

absl::Status EarlyStop::Add(int64_t step, float loss) {
  losses_[step] = std::isnan(loss) ? INFINITY : loss;
  // The model comes first. After a crash between the two, this evaluation is made again.
  if (best().first == step) GW_RETURN_IF_ERROR(save_());
  std::string text;
  for (const auto& [each_step, each_loss] : losses_)
    absl::StrAppend(&text, each_step, " ", FormatFloat(each_loss), "\n");
  return path_.empty() ? absl::OkStatus() : WriteFileAtomically(path_, {text});
}

bool EarlyStop::HasRunOutOfPatience() const {
  return std::distance(FindBest(), losses_.end()) > patience_;
}

void EarlyStop::Close() const {
  if (std::error_code ignored; !outlives_job_) std::filesystem::remove(path_, ignored);
}

}  // namespace gradwire
