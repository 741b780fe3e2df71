#include <algorithm>
#include <array>
#include <cmath>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/strip.h"
#include "common/base/report.h"
#include "trainer/data/record_format.h"
#include "trainer/data/text_reader.h"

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

// As opposed to a blank or a comment. With no label, a row may be nothing but its separators.
bool HasFields(absl::string_view line) {
  const size_t first = line.find_first_not_of(" \t,");
  if (first == line.npos) return FieldsIn(line) == kFeatures;
  return line[first] != '#' || LooksLikeCriteo(line);
}

bool IsHeader(absl::string_view line) {
  const char delimiter = DelimiterOf(line);
  const absl::string_view first = NextField(line, delimiter);
  return absl::EqualsIgnoreCase(first, "label") || first == "I1" ||
         NextField(line, delimiter) == "I1";
}

class Criteo : public RecordFormat {
 public:
  using RecordFormat::RecordFormat;

  absl::Status MapInputs(const std::vector<std::string>& ignored) {
    for (size_t i = 0; i < spec_.inputs.size(); ++i) {
      const SampleSpec::Input& input = spec_.inputs[i];
      size_t column = 0;
      while (column < kCategories && input.name != CategoryName(column)) ++column;
      const bool left_out = std::count(ignored.begin(), ignored.end(), input.name) > 0;
      if (left_out && input.list) continue;
      if (input.name == kNumbersName && !input.ids && input.size() == kNumbers) {
        numbers_ = i;
        ignores_numbers_ = left_out;
      } else if (column < kCategories && input.ids && input.size() == 1 && !left_out) {
        categories_[column] = i;
      } else {
        return Invalid(
            "Criteo's rows have 13 numbers as 'dense', and an id each as 'C1' to 'C26', ",
            "none of which suits the model's input '", Printable(input.name), "'");
      }
    }
    return absl::OkStatus();
  }

  // Each file's first row says whether its rows have labels.
  absl::Status FindLayouts(std::optional<bool> header) {
    for (const std::string& path : paths) {
      GW_ASSIGN_OR_RETURN(TextReader reader, TextReader::Open(path, TextReader::kLines));
      Layout& layout = layouts_.emplace_back();
      for (bool first = true;;) {
        GW_ASSIGN_OR_RETURN(const absl::string_view text, reader.Next());
        if (!text.empty() && !HasFields(text)) continue;
        layout = {reader.line(), FieldsIn(text) > kFeatures || spec_.labelled};
        if (text.empty() || !std::exchange(first, false) || !header.value_or(IsHeader(text))) break;
      }
    }
    return absl::OkStatus();
  }

  bool IsRow(const Line& line) const override {
    return line.number >= layouts_[line.file].first_line && HasFields(line.text) &&
           !IsHeader(line.text);
  }

  absl::StatusOr<int64_t> Inspect(const Line& line) const override {
    const bool labelled = layouts_[line.file].labelled;
    const size_t fields = FieldsIn(line.text), expected = kFeatures + labelled;
    if (fields == expected ||
        (fields == expected + 1 && line.text.back() == DelimiterOf(line.text))) {
      return 3 * kFeatures;
    }
    return Invalid("it has ", Count(fields, "field"), ", but Criteo's rows have ",
                   labelled ? "a label, " : "", kNumbers, " numbers and ", kCategories,
                   " categories");
  }

  absl::Status Parse(const Line& line, Sample& sample) const override {
    absl::string_view text = line.text;
    const char delimiter = DelimiterOf(text);
    if (layouts_[line.file].labelled) {
      const absl::string_view label = NextField(text, delimiter);
      GW_RETURN_IF_ERROR(PutLabel(label, sample));
      // Otherwise a row with no label and a separator at its end would be read one column off.
      if (!spec_.labelled && label != "?" && spec_.label != SampleSpec::kNumbers &&
          !spec_.CheckLabel(std::abs(ParseFloat(label).value_or(NAN))).ok()) {
        return Invalid("it has a field for the label, but '", Printable(label), "' is none");
      }
    }
    for (size_t i = 0; i < kNumbers; ++i) {
      const absl::string_view field = NextField(text, delimiter);
      if (!numbers_) continue;
      const absl::Status status = PutNumber(*numbers_, i, ignores_numbers_ ? "" : field, sample);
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
  struct Layout {
    int64_t first_line = 0;
    bool labelled = true;
  };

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
  bool ignores_numbers_ = false;
  std::vector<Layout> layouts_;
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

Format NewCriteo(const Paths& paths, const SampleSpec& spec, const DataOptions& options) {
  GW_RETURN_IF_ERROR(CriteoInputs(options).status());
  auto format = std::make_shared<Criteo>(paths, spec);
  GW_RETURN_IF_ERROR(format->MapInputs(options.ignore_columns));
  GW_RETURN_IF_ERROR(format->FindLayouts(options.header));
  return format;
}

}  // namespace gradwire
