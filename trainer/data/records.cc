#include "trainer/data/records.h"

#include <algorithm>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "common/base/report.h"
#include "trainer/data/record_format.h"
#include "trainer/data/text_reader.h"

namespace gradwire {
namespace {

// Empty if the line does not tell.
std::string FormatOf(absl::string_view line) {
  if (LooksLikeCriteo(line)) return kCriteo;
  std::string format;
  for (absl::string_view word = NextWord(line); !word.empty(); word = NextWord(line)) {
    const size_t colon = word.find(':');
    if (colon == word.npos) continue;
    const absl::string_view name = word.substr(0, colon);
    const bool numbered =
        name == "qid" || std::all_of(name.begin(), name.end(), absl::ascii_isdigit);
    if (!numbered || word.rfind(':') != colon) return kSlots;
    format = kLibsvm;
  }
  return format;
}

absl::StatusOr<std::string> FindFormat(const Paths& paths, const DataOptions& options) {
  constexpr int kLines = 64;
  if (!options.format.empty()) return options.format;
  const TextFileSet set(paths, TextReader::kLines);
  TextFiles files(set);
  for (int i = 0; i < kLines; ++i) {
    GW_ASSIGN_OR_RETURN(const absl::string_view line, files.Next());
    if (line.empty() && i == 0) return Invalid(ListSome(paths), ": it is empty");
    if (std::string format = FormatOf(line); !format.empty()) return format;
  }
  return Invalid(paths[0],
                 ": it is neither libsvm (label id:value ...), Criteo's TSV (40 fields) nor slots "
                 "(name:value ...), which a model with lists of ids needs");
}

absl::Status CheckFlags(const std::string& format, const DataOptions& options) {
  const char* unused = format != kSlots && !options.label_column.empty()      ? "label_column"
                       : format != kSlots && !options.dense_slots.empty()     ? "dense_slots"
                       : format == kLibsvm && !options.ignore_columns.empty() ? "ignore_columns"
                       : format != kCriteo && options.header                  ? "header"
                                                                              : nullptr;
  return unused ? Invalid("--", unused, " means nothing for ", format, " data") : absl::OkStatus();
}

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

absl::StatusOr<Schema> FindSchema(const Paths& paths, const DataOptions& options) {
  Schema schema{options.format.empty() ? kCriteo : options.format};
  if (!paths.empty()) {
    GW_ASSIGN_OR_RETURN(schema.format, FindFormat(paths, options));
  }
  if (schema.format == kLibsvm) return Schema{kLibsvm, {ListInput("features")}};
  GW_ASSIGN_OR_RETURN(
      schema.inputs, schema.format == kCriteo ? CriteoInputs(options) : SlotInputs(paths, options));
  return schema;
}

absl::StatusOr<Source> OpenRecords(const Paths& paths, const SampleSpec& spec,
                                   const DataOptions& options, Reading& reading) {
  GW_ASSIGN_OR_RETURN(const std::string name, FindFormat(paths, options));
  GW_RETURN_IF_ERROR(CheckFlags(name, options));
  if (spec.labelled && spec.label_size() != 1) {
    return Invalid(paths[0], ": ", name, " rows have one label, but the loss takes ",
                   spec.label_size());
  }
  v1::DataLayout& layout = reading.layout;
  const DataOptions all = WithRecordedFlags(options, name, layout);
  const Format format = name == kLibsvm   ? NewLibsvm(paths, spec)
                        : name == kCriteo ? NewCriteo(paths, spec, all, layout)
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
