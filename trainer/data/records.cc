#include "trainer/data/records.h"

#include <algorithm>

#include "trainer/data/record_format.h"

namespace gradwire {
namespace {

// Adds what the flags said in training, and records the result.
DataOptions WithRecordedFlags(DataOptions options, const std::string& format,
                              v1::DataLayout& layout) {
  Names &labels = options.label_column, &ignored = options.ignore_columns;
  if (format == kLibsvm) return options;
  if (labels.empty()) labels.assign(layout.label_names().begin(), layout.label_names().end());
  for (const std::string& name : layout.ignored_names()) {
    if (std::ranges::count(ignored, name) + std::ranges::count(labels, name) == 0)
      ignored.push_back(name);
  }
  std::ranges::sort(ignored);
  layout.mutable_label_names()->Assign(labels.begin(), labels.end());
  layout.mutable_ignored_names()->Assign(ignored.begin(), ignored.end());
  return options;
}

}  // namespace

absl::StatusOr<std::vector<SampleSpec::Input>> RecordInputs(const Paths& paths,
                                                            const std::string& format,
                                                            DataOptions options,
                                                            const v1::DataLayout& layout) {
  if (format == kLibsvm) return std::vector{ListInput("features")};
  const auto is_ignored = [&](const std::string& name) {
    return std::ranges::count(layout.ignored_names(), name) > 0;
  };
  // What was left out before need not be in this data.
  std::erase_if(options.ignore_columns, is_ignored);
  if (options.label_column.empty())
    options.label_column.assign(layout.label_names().begin(), layout.label_names().end());
  GW_ASSIGN_OR_RETURN(auto inputs,
                      format == kCriteo ? CriteoInputs(options) : SlotInputs(paths, options));
  std::erase_if(inputs, [&](const SampleSpec::Input& input) { return is_ignored(input.name); });
  return inputs;
}

absl::StatusOr<Source> OpenRecords(const Paths& paths, const std::string& name,
                                   const SampleSpec& spec, const DataOptions& options,
                                   Reading& reading) {
  v1::DataLayout& layout = reading.layout;
  const DataOptions all = WithRecordedFlags(options, name, layout);
  const Format format = name == kLibsvm   ? NewLibsvm(paths, spec)
                        : name == kCriteo ? NewCriteo(paths, spec, all, reading)
                                          : NewSlots(paths, spec, all);
  if (!format.ok()) return Annotate(format.status(), paths[0]);
  GW_ASSIGN_OR_RETURN(const LineSurvey survey, SurveyLines(**format));
  if (name == kLibsvm && spec.labelled && reading.history == Reading::kUntrained) {
    const std::vector<float> labels = FindClassLabels(survey, spec);
    layout.mutable_class_labels()->Assign(labels.begin(), labels.end());
  }
  (*format)->SetClassLabels({layout.class_labels().begin(), layout.class_labels().end()});
  if (options.format.empty()) {
    if (name == kLibsvm) GW_RETURN_IF_ERROR(CheckNotSlots(survey));
    reading.notes.push_back(paths[0] + " is read as " + name + "; see --format");
  }
  return OpenLines(*format, survey, spec, options);
}

}  // namespace gradwire
