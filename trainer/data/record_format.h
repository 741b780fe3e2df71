// What the readers of records share.

#pragma once

#include "trainer/data/records.h"

namespace gradwire {

class RecordFormat : public LineFormat {
 public:
  RecordFormat(Paths paths, SampleSpec spec)
      : LineFormat(std::move(paths), TextReader::kLines), spec_(std::move(spec)) {}

  // These suit rows of words, with comments from a word that begins with '#'.
  bool IsRow(const Line& line) const override;
  absl::StatusOr<int64_t> Inspect(const Line& line) const override;

  // Makes the label `labels[i]` stand for class i, and any other an error.
  void SetClassLabels(std::vector<float> labels) { class_labels_ = std::move(labels); }

 protected:
  // -1 counts as 0 where there are two classes. One that is not needed must still be a number, or a
  // line of any other format would pass for a row with no features.
  absl::Status PutLabel(absl::string_view text, Sample& sample) const;
  absl::Status PutNumber(size_t input, size_t offset, absl::string_view text, Sample& sample) const;

  const SampleSpec spec_;

 private:
  std::vector<float> class_labels_;
};

using Format = absl::StatusOr<std::shared_ptr<RecordFormat>>;

// Takes the next word off `text`. It is empty at the end of the line, or at a comment.
absl::string_view NextWord(absl::string_view& text);
absl::StatusOr<float> ParseFloat(absl::string_view text);
SampleSpec::Input ListInput(std::string name);

// libsvm.cc
Format NewLibsvm(const Paths& paths, const SampleSpec& spec);
// The labels in order, if there is one for each of the model's classes but they are not the
// classes' own numbers, as with 1 and 2. Otherwise none.
std::vector<float> FindClassLabels(const LineSurvey& survey, const SampleSpec& spec);
// Fails if the values of the rows look like ids, which would make the rows slots.
absl::Status CheckNotSlots(const LineSurvey& survey);

// criteo.cc
struct CriteoLikeness {
  // The line has most of the names I1 to I13 and C1 to C26.
  bool usual_header = false;
  // It names a label as only a log does, such as `clicked`.
  bool names_click = false;
  // It has about 40 fields; they begin with a number; they are numbers and then hexadecimal ids.
  bool width = false;
  bool label = false;
  bool cells = false;
};
CriteoLikeness CompareWithCriteo(absl::string_view line);
absl::StatusOr<std::vector<SampleSpec::Input>> CriteoInputs(const DataOptions& options);
Format NewCriteo(const Paths& paths, const SampleSpec& spec, const DataOptions& options,
                 Reading& reading);

// slots.cc. Finding the slots takes a pass over the data.
absl::StatusOr<std::vector<SampleSpec::Input>> SlotInputs(const Paths& paths,
                                                          const DataOptions& options);
Format NewSlots(const Paths& paths, const SampleSpec& spec, const DataOptions& options);

}  // namespace gradwire
