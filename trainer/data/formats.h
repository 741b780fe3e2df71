// Tells the text formats with named fields apart.

#pragma once

#include "trainer/data/data_options.h"
#include "trainer/data/folders.h"

namespace gradwire {

// The values of --format. The first is any log with columns.
inline constexpr char kCsv[] = "csv", kLibsvm[] = "libsvm", kCriteo[] = "criteo",
                      kSlots[] = "slots";

// Goes by `options.format`, or else by the other flags and the first rows.
absl::StatusOr<std::string> FindFormat(const Paths& paths, const DataOptions& options);

// Fails if --format would give other ids than those of a model's format. Either may be empty.
absl::Status CheckSameIds(const std::string& flag, const std::string& trained);

// Fails if a flag means nothing for that format. An empty one stands for any other data.
absl::Status CheckFlagsFit(const std::string& format, const DataOptions& options);

}  // namespace gradwire
