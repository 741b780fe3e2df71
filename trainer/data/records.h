// The formats whose rows have named fields and lists of ids: libsvm, Criteo's, and Paddle's slots.

#pragma once

#include "trainer/data/lines.h"

namespace gradwire {

inline constexpr char kLibsvm[] = "libsvm", kCriteo[] = "criteo", kSlots[] = "slots";

// The fields of some data, as the inputs of a model that takes them all.
struct Schema {
  std::string format;
  std::vector<SampleSpec::Input> inputs;
};

// Both go by `options.format`, or else by the first rows. With no rows, it is Criteo's.
absl::StatusOr<Schema> FindSchema(const Paths& paths, const DataOptions& options);
absl::StatusOr<Source> OpenRecords(const Paths& paths, const SampleSpec& spec,
                                   const DataOptions& options, Reading& reading);

}  // namespace gradwire
