#include "trainer/data/record_format.h"

#include <algorithm>

#include "absl/strings/ascii.h"
#include "absl/strings/str_join.h"
#include "common/base/report.h"
#include "trainer/data/cells.h"
#include "trainer/data/dialect.h"

namespace gradwire {

absl::string_view NextWord(absl::string_view& text) {
  const auto separates = [](char c) { return absl::ascii_isspace(c); };
  const char* begin = std::find_if_not(text.begin(), text.end(), separates);
  const char* end = std::find_if(begin, text.end(), separates);
  // A spreadsheet's #N/A is a value, and no comment.
  if (begin != end && *begin == '#' && !MeansMissing({begin, size_t(end - begin)})) end = begin;
  text.remove_prefix(end - text.begin());
  return {begin, static_cast<size_t>(end - begin)};
}

absl::StatusOr<float> ParseFloat(absl::string_view text) {
  static const Dialect plain;
  const std::optional<double> number = plain.Number(text);
  if (!number) return Invalid("'", Printable(text), "' is not a number");
  GW_RETURN_IF_ERROR(SampleSpec::CheckFloat(*number));
  return *number;
}

SampleSpec::Input ListInput(std::string name) {
  return {.name = std::move(name), .ids = true, .any_id = true, .list = true};
}

bool RecordFormat::IsRow(const Line& line) const {
  absl::string_view text = line.text;
  return !NextWord(text).empty();
}

absl::StatusOr<int64_t> RecordFormat::Inspect(const Line& line) const {
  return 1 + 2 * std::count(line.text.begin(), line.text.end(), ':');
}

absl::Status RecordFormat::PutLabel(absl::string_view text, Sample& sample) const {
  if (!spec_.labelled && (text.empty() || text == "?")) return absl::OkStatus();
  if (text.empty()) return Invalid("it has no label");
  const absl::StatusOr<float> label = ParseFloat(text);
  if (!label.ok()) return Annotate(label.status(), "the label");
  if (!spec_.labelled) return absl::OkStatus();
  float value = spec_.MinusOneAsZero(*label);
  if (!class_labels_.empty()) {
    const auto found = std::ranges::find(class_labels_, *label);
    if (found == class_labels_.end()) {
      return Invalid("label ", *label, " is none of the model's, which are ",
                     absl::StrJoin(class_labels_, ", "));
    }
    value = found - class_labels_.begin();
  }
  return spec_.PutLabel(value, sample);
}

absl::Status RecordFormat::PutNumber(size_t input, size_t offset, absl::string_view text,
                                     Sample& sample) const {
  float& value = sample.inputs[input][offset] = 0;
  if (text.empty()) return absl::OkStatus();
  GW_ASSIGN_OR_RETURN(value, ParseFloat(text));
  value = Transformed(spec_.inputs[input], value);
  return absl::OkStatus();
}

}  // namespace gradwire
