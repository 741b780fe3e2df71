// The formats whose rows have named fields and lists of ids: libsvm, Criteo's, and Paddle's slots.

#pragma once

#include "trainer/data/formats.h"
#include "trainer/data/lines.h"

namespace gradwire {

// The inputs of a model that takes all of the data's fields, but for those that an earlier training
// with this `layout` has left out.
absl::StatusOr<std::vector<SampleSpec::Input>> RecordInputs(const Paths& paths,
                                                            const std::string& format,
                                                            DataOptions options,
                                                            const v1::DataLayout& layout);

absl::StatusOr<Source> OpenRecords(const Paths& paths, const std::string& name,
                                   const SampleSpec& spec, const DataOptions& options,
                                   Reading& reading);

}  // namespace gradwire
