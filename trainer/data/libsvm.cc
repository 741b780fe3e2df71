#include <algorithm>
#include <set>

#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "common/base/report.h"
#include "trainer/data/record_format.h"

namespace gradwire {
namespace {

class Libsvm : public RecordFormat {
 public:
  using RecordFormat::RecordFormat;

  absl::Status Parse(const Line& line, Sample& sample) const override {
    absl::string_view text = line.text, word = NextWord(text);
    const bool labelled = !absl::StrContains(word, ':');
    if (!labelled && spec_.labelled) {
      return Invalid("it has no label before its id:value pairs. Slots need --format=slots, and ",
                     "must be written slot:id, not id:slot");
    }
    GW_RETURN_IF_ERROR(PutLabel(labelled ? word : "", sample));
    for (word = labelled ? NextWord(text) : word; !word.empty(); word = NextWord(text)) {
      if (absl::StartsWith(word, "qid:")) continue;
      const size_t colon = word.find(':');
      uint64_t id = 0;
      if (colon == word.npos || !absl::SimpleAtoi(word.substr(0, colon), &id)) {
        return Invalid("'", Printable(word), "' is not id:value with an id from 0 to 2^64 - 1");
      }
      const absl::StatusOr<float> value = ParseFloat(word.substr(colon + 1));
      if (!value.ok()) return Annotate(value.status(), absl::StrCat("id ", id));
      sample.lists[0].push_back({id, *value});
    }
    return absl::OkStatus();
  }
};

}  // namespace

Format NewLibsvm(const Paths& paths, const SampleSpec& spec) {
  if (spec.inputs.size() == 1 && spec.inputs[0].list) return std::make_shared<Libsvm>(paths, spec);
  return Invalid("libsvm data suits only a model whose one input is a list, such as logistic");
}

std::vector<float> FindClassLabels(const LineSurvey& survey, const SampleSpec& spec) {
  const int64_t classes = spec.label == SampleSpec::kClass ? spec.outputs : 2;
  std::set<float> labels;
  for (const SampledRow& row : survey.sample) {
    absl::string_view text = row.text;
    if (const absl::StatusOr<float> label = ParseFloat(NextWord(text)); label.ok())
      labels.insert(*label);
  }
  const auto is_valid = [&](float label) {
    return spec.CheckLabel(label).ok() || (classes == 2 && label == -1);
  };
  if (std::ssize(labels) != classes || std::ranges::all_of(labels, is_valid)) return {};
  return {labels.begin(), labels.end()};
}

absl::Status CheckNotSlots(const LineSurvey& survey) {
  constexpr uint64_t kLarge = 1000;
  int64_t surplus = 0;
  for (const SampledRow& row : survey.sample) {
    absl::string_view text = row.text;
    for (absl::string_view word = NextWord(text); !word.empty(); word = NextWord(text)) {
      const size_t colon = word.find(':');
      if (colon == word.npos || absl::StartsWith(word, "qid:")) continue;
      uint64_t value = 0;
      if (!absl::SimpleAtoi(word.substr(colon + 1), &value)) return absl::OkStatus();
      surplus += value >= kLarge ? 1 : -1;
    }
  }
  if (surplus <= 0) return absl::OkStatus();
  return Invalid(survey.summary.name, ": its values are large whole numbers, which may be ids; ",
                 "say --format=slots or --format=libsvm");
}

}  // namespace gradwire
