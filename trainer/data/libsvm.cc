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

}  // namespace gradwire
