// Matches the columns of a log with a model's inputs, which have the same names.

#pragma once

#include "trainer/data/log_files.h"

namespace gradwire {

// The inputs of a model that takes all of a log's fields, in natural order of their names. The
// columns of the `known` inputs are left out, since those keep their meaning.
absl::StatusOr<std::vector<SampleSpec::Input>> LogInputs(const LogFiles& log,
                                                         const DataOptions& options,
                                                         const v1::DataLayout& layout,
                                                         absl::Span<const SampleSpec::Input> known);

// Whether later data must have a column for this input of a model: it has had one in its last
// training.
bool NeedsColumn(const v1::DataLayout& layout, const std::string& input);

// A column that the model needs must be there, unless it is ignored or the reading lets fields be
// absent.
absl::StatusOr<Source> OpenLog(const std::shared_ptr<LogFiles>& log, const SampleSpec& spec,
                               const DataOptions& options, Reading& reading);

}  // namespace gradwire
