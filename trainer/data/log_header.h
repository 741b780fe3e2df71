// Finds out how a log's file is written: its separator, its header and its decimal mark. Unlike a
// table of numbers, a log may have text in any column.

#pragma once

#include "trainer/data/dialect.h"

namespace gradwire {

// Whether a log's column of this name is the label, unless a flag or the model says otherwise.
bool IsClickName(absl::string_view name);

// Goes by the file's first lines. `known` has names that its header may be expected to have. A file
// with nothing in it has no columns.
absl::StatusOr<Dialect> SniffLog(const std::string& path, const DataOptions& options,
                                 const Names& known);

}  // namespace gradwire
