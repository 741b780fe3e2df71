#include <algorithm>
#include <array>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/strip.h"
#include "common/base/report.h"
#include "trainer/data/record_format.h"

namespace gradwire {
namespace {

constexpr size_t kNumbers = 13, kCategories = 26, kFeatures = kNumbers + kCategories;
constexpr char kNumbersName[] = "dense";

std::string CategoryName(size_t index) { return absl::StrCat("C", index + 1); }

char DelimiterOf(absl::string_view line) { return absl::StrContains(line, '\t') ? '\t' : ','; }

size_t FieldsIn(absl::string_view line) {
  return std::count(line.begin(), line.end(), DelimiterOf(line)) + 1;
}

absl::string_view NextField(absl::string_view& line, char delimiter) {
  const size_t end = std::min(line.find(delimiter), line.size());
  absl::string_view field = absl::StripAsciiWhitespace(line.substr(0, end));
  line.remove_prefix(std::min(end + 1, line.size()));
  if (field.size() > 1 && field.front() == '"' && field.back() == '"') {
    field = field.substr(1, field.size() - 2);
  }
  return field;
}

class Criteo : public RecordFormat {
 public:
  using RecordFormat::RecordFormat;

  absl::Status MapInputs() {
    for (size_t i = 0; i < spec_.inputs.size(); ++i) {
      const SampleSpec::Input& input = spec_.inputs[i];
      size_t column = 0;
      while (column < kCategories && input.name != CategoryName(column)) ++column;
      if (input.name == kNumbersName && !input.ids && input.size() == kNumbers) {
        numbers_ = i;
      } else if (column < kCategories && input.ids && input.size() == 1) {
        categories_[column] = i;
      } else {
        return Invalid(
            "Criteo's rows have 13 numbers as 'dense', and an id each as 'C1' to 'C26', ",
            "none of which suits the model's input '", Printable(input.name), "'");
      }
    }
    return absl::OkStatus();
  }

  // With no label, a row may be nothing but its separators.
  bool IsRow(const Line& line) const override {
    absl::string_view text = line.text;
    if (text.find_first_not_of(" \t,") == text.npos) return FieldsIn(text) == kFeatures;
    const absl::string_view first = NextField(text, DelimiterOf(text));
    return !absl::StartsWith(first, "#") && !absl::EqualsIgnoreCase(first, "label") &&
           first != "I1";
  }

  absl::StatusOr<int64_t> Inspect(const Line& line) const override {
    const size_t fields = FieldsIn(line.text);
    const bool spare = line.text.back() == DelimiterOf(line.text);
    if (fields == kFeatures + 1 || (fields == kFeatures && !spec_.labelled) ||
        (fields == kFeatures + 2 && spare)) {
      return 3 * kFeatures;
    }
    return Invalid("it has ", Count(fields, "field"), ", but Criteo's rows have a label, ",
                   kNumbers, " numbers and ", kCategories, " categories");
  }

  absl::Status Parse(const Line& line, Sample& sample) const override {
    absl::string_view text = line.text;
    const char delimiter = DelimiterOf(text);
    const bool labelled = FieldsIn(text) > kFeatures;
    GW_RETURN_IF_ERROR(PutLabel(labelled ? NextField(text, delimiter) : "", sample));
    for (size_t i = 0; i < kNumbers; ++i) {
      const absl::string_view field = NextField(text, delimiter);
      if (!numbers_) continue;
      const absl::Status status = PutNumber(*numbers_, i, field, sample);
      if (!status.ok()) return Annotate(status, absl::StrCat("column I", i + 1));
    }
    for (size_t i = 0; i < kCategories; ++i) {
      const absl::string_view field = NextField(text, delimiter);
      const std::optional<size_t> input = categories_[i];
      if (!input) continue;
      const absl::Status status = PutCategory(*input, field, sample);
      if (!status.ok()) return Annotate(status, "column " + CategoryName(i));
    }
    return absl::OkStatus();
  }

 private:
  absl::Status PutCategory(size_t input, absl::string_view field, Sample& sample) const {
    const bool list = spec_.inputs[input].list;
    if (field.empty())
      return list ? absl::OkStatus() : Invalid("it is empty, and no list reads it");
    uint64_t id = 0;
    if (!absl::SimpleHexAtoi(field, &id)) {
      return Invalid("'", Printable(field), "' is not a hexadecimal number of up to 16 digits");
    }
    if (list) {
      sample.lists[input].push_back({id});
    } else {
      sample.ids[input][0] = id;
    }
    return absl::OkStatus();
  }

  // The inputs that take them.
  std::optional<size_t> numbers_;
  std::array<std::optional<size_t>, kCategories> categories_;
};

}  // namespace

bool LooksLikeCriteo(absl::string_view line) {
  const size_t fields = FieldsIn(line);
  return fields >= kFeatures && fields <= kFeatures + 2 && !absl::StrContains(line, ':');
}

absl::StatusOr<std::vector<SampleSpec::Input>> CriteoInputs(const DataOptions& options) {
  std::vector<SampleSpec::Input> inputs = {
      {.name = kNumbersName, .shape = {kNumbers}, .signed_log = true}};
  for (size_t i = 0; i < kCategories; ++i) inputs.push_back(ListInput(CategoryName(i)));
  for (const std::string& name : options.ignore_columns) {
    if (std::erase_if(inputs, [&](const auto& input) { return input.name == name; }) == 0) {
      return Invalid("--ignore_columns: '", name, "' is neither dense nor one of C1 to C26");
    }
  }
  return inputs;
}

Format NewCriteo(const Paths& paths, const SampleSpec& spec) {
  const auto format = std::make_shared<Criteo>(paths, spec);
  GW_RETURN_IF_ERROR(format->MapInputs());
  return format;
}

}  // namespace gradwire
