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
  TextFiles files(paths, TextReader::kLines);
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
                                   const DataOptions& options, std::vector<std::string>& notes) {
  GW_ASSIGN_OR_RETURN(const std::string name, FindFormat(paths, options));
  GW_RETURN_IF_ERROR(CheckFlags(name, options));
  if (spec.labelled && spec.label_size() != 1) {
    return Invalid(paths[0], ": ", name, " rows have one label, but the loss takes ",
                   spec.label_size());
  }
  const Format format = name == kLibsvm   ? NewLibsvm(paths, spec)
                        : name == kCriteo ? NewCriteo(paths, spec, options)
                                          : NewSlots(paths, spec, options);
  if (!format.ok()) return Annotate(format.status(), paths[0]);
  if (options.format.empty()) notes.push_back(paths[0] + " is read as " + name + "; see --format");
  return OpenLines(*format, spec, options.shuffle_window);
}

}  // namespace gradwire
