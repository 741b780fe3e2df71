#include <algorithm>
#include <array>
#include <cmath>

#include "absl/strings/numbers.h"
#include "common/base/report.h"
#include "trainer/data/criteo_header.h"
#include "trainer/data/record_format.h"

namespace gradwire {
namespace {

using criteo::kCategories;
using criteo::kFeatures;
using criteo::kNumbers;

constexpr char kNumbersName[] = "dense";

std::string CategoryName(int index) { return criteo::FeatureName(kNumbers + index); }

class Criteo : public RecordFormat {
 public:
  using RecordFormat::RecordFormat;

  absl::Status MapInputs(const std::vector<std::string>& ignored) {
    for (size_t i = 0; i < spec_.inputs.size(); ++i) {
      const SampleSpec::Input& input = spec_.inputs[i];
      int column = 0;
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

  absl::Status FindLayouts(std::optional<bool> header, Names& known) {
    for (const std::string& path : files.paths()) {
      const absl::Status status = AddLayout(path, header, known);
      // The caller names the first file.
      GW_RETURN_IF_ERROR(path == files.paths()[0] ? status : Annotate(status, path));
    }
    return absl::OkStatus();
  }

  // The names of the first file's columns that no model of this format takes.
  Names OtherColumns() const {
    const auto& [dialect, roles] = layouts_[0];
    Fields header;
    dialect.Split(dialect.header_text, header);
    Names names;
    for (size_t i = 0; i < std::min(header.size(), roles.size()); ++i) {
      if (roles[i] == criteo::kIgnored && !header[i].empty()) names.emplace_back(header[i]);
    }
    return names;
  }

  bool IsRow(const Line& line) const override {
    const Dialect& dialect = layouts_[line.file].dialect;
    return line.number >= dialect.first_line && criteo::HasFields(line.text) &&
           line.text != dialect.header_text;
  }

  absl::StatusOr<int64_t> Inspect(const Line& line) const override {
    const auto& [dialect, roles] = layouts_[line.file];
    if (size_t(std::ranges::count(line.text, dialect.delimiter)) + 1 != roles.size())
      GW_RETURN_IF_ERROR(Split(line).status());
    return 3 * kFeatures;
  }

  absl::Status Parse(const Line& line, Sample& sample) const override {
    GW_ASSIGN_OR_RETURN(const Fields* fields, Split(line));
    if (ignores_numbers_ && numbers_) std::ranges::fill(sample.inputs[*numbers_], 0.0f);
    const std::vector<int>& roles = layouts_[line.file].roles;
    for (size_t i = 0; i < roles.size(); ++i) {
      const absl::string_view field = (*fields)[i];
      if (roles[i] == criteo::kLabel) GW_RETURN_IF_ERROR(PutOrCheckLabel(field, sample));
      const std::optional<size_t> input = InputOf(roles[i]);
      if (!input) continue;
      const absl::Status status = roles[i] < kNumbers ? PutNumber(*input, roles[i], field, sample)
                                                      : PutCategory(*input, field, sample);
      if (!status.ok()) return Annotate(status, "column " + criteo::FeatureName(roles[i]));
    }
    return absl::OkStatus();
  }

  const Dialect* DialectOf(size_t file) const override { return &layouts_[file].dialect; }

 private:
  // The input that takes a feature, if any does.
  std::optional<size_t> InputOf(int role) const {
    if (role < 0 || (role < kNumbers && ignores_numbers_)) return std::nullopt;
    return role < kNumbers ? numbers_ : categories_[role - kNumbers];
  }

  absl::Status AddLayout(const std::string& path, std::optional<bool> header, Names& known) {
    GW_ASSIGN_OR_RETURN(criteo::FileLayout layout,
                        criteo::FindLayout(path, header, spec_.labelled, known));
    // As `split` leaves them, only the first may have a header.
    if (!layouts_.empty() && layout.dialect.header_text.empty() &&
        layouts_[0].roles.size() == layout.roles.size()) {
      layout.roles = layouts_[0].roles;
    }
    Names lacking;
    const auto lacks = [&](int role) { return std::ranges::count(layout.roles, role) == 0; };
    if (spec_.labelled && lacks(criteo::kLabel)) lacking.emplace_back("the label");
    for (int feature = 0; feature < kFeatures; ++feature) {
      if (InputOf(feature) && lacks(feature))
        lacking.push_back(known.empty() ? criteo::FeatureName(feature) : known[feature]);
    }
    if (!layout.roles.empty() && !lacking.empty())
      return Invalid("its header has no column for ", ListSome(lacking));
    layout.dialect.columns = layout.roles.size();
    layouts_.push_back(std::move(layout));
    return absl::OkStatus();
  }

  // The fields are valid until this thread's next call.
  absl::StatusOr<const Fields*> Split(const Line& line) const {
    thread_local Fields fields;
    const Dialect& dialect = layouts_[line.file].dialect;
    dialect.Split(line.text, fields);
    if (fields.size() == dialect.columns) return &fields;
    if (!dialect.header_text.empty()) {
      return Invalid("it has ", Count(fields.size(), "field"), ", but the header has ",
                     dialect.columns);
    }
    return Invalid("it has ", Count(fields.size(), "field"), ", but Criteo's rows have ",
                   dialect.columns > kFeatures ? "a label, " : "", kNumbers, " numbers and ",
                   kCategories, " categories");
  }

  absl::Status PutOrCheckLabel(absl::string_view label, Sample& sample) const {
    GW_RETURN_IF_ERROR(PutLabel(label, sample));
    // Otherwise a row with no label and a separator at its end would be read one column off.
    if (!spec_.labelled && label != "?" && spec_.label != SampleSpec::kNumbers &&
        !spec_.CheckLabel(std::abs(ParseFloat(label).value_or(NAN))).ok()) {
      return Invalid("it has a field for the label, but '", Printable(label), "' is none");
    }
    return absl::OkStatus();
  }

  absl::Status PutCategory(size_t input, absl::string_view field, Sample& sample) const {
    const bool list = spec_.inputs[input].list;
    if (field.empty())
      return list ? absl::OkStatus() : Invalid("it is empty, and no list reads it");
    uint64_t id = 0;
    if (!absl::SimpleHexAtoi(field, &id)) {
      return Invalid("'", Printable(field), "' is not a hexadecimal number of up to 16 digits; ",
                     "a new model takes any text with --format=csv");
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
  std::vector<criteo::FileLayout> layouts_;
};

}  // namespace

absl::StatusOr<std::vector<SampleSpec::Input>> CriteoInputs(const DataOptions& options) {
  std::vector<SampleSpec::Input> inputs = {
      {.name = kNumbersName, .shape = {kNumbers}, .transform = v1::Input::SIGNED_LOG}};
  for (int i = 0; i < kCategories; ++i) inputs.push_back(ListInput(CategoryName(i)));
  for (const std::string& name : options.ignore_columns) {
    if (std::erase_if(inputs, [&](const auto& input) { return input.name == name; }) == 0) {
      return Invalid("--ignore_columns: '", name, "' is neither dense nor one of C1 to C26");
    }
  }
  return inputs;
}

Format NewCriteo(const Paths& paths, const SampleSpec& spec, const DataOptions& options,
                 Reading& reading) {
  v1::DataLayout& layout = reading.layout;
  GW_RETURN_IF_ERROR(CriteoInputs(options).status());
  auto format = std::make_shared<Criteo>(paths, spec);
  GW_RETURN_IF_ERROR(format->MapInputs(options.ignore_columns));
  Names known(layout.criteo_names().begin(), layout.criteo_names().end());
  if (known.size() != kFeatures) known.clear();
  GW_RETURN_IF_ERROR(format->FindLayouts(options.header, known));
  layout.mutable_criteo_names()->Assign(known.begin(), known.end());
  if (options.trains) {
    const Names others = format->OtherColumns();
    reading.notes.push_back(
        absl::StrCat("the data is read as Criteo's 13 numbers and 26 categories",
                     others.empty() ? "" : ", without " + ListSome(others),
                     "; a new model with --format=csv would take every column, as a click log"));
  }
  return format;
}

}  // namespace gradwire
