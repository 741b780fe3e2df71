// Data in memory.

#pragma once

#include <memory>

#include "trainer/data/array_files.h"
#include "trainer/data/sample_spec.h"

namespace gradwire {

using Source = std::shared_ptr<const DataSource>;

// Arrays that belong together, with the same rows.
struct ArraySet {
  std::string origin;
  Arrays arrays;
  // What to add to an error about an array that is not there.
  std::vector<std::string> remarks;

  // `name` is that of the labels, if the user gave one. Null if there are none.
  const Array* Labels(const std::string& name) const;
  // The array of that name. A model's only input also takes the only array beside the labels.
  absl::StatusOr<Array> Input(const std::string& name, bool only, const Array* labels) const;
};

// Checks every shape and value against `spec`.
absl::StatusOr<Source> BindArrays(const ArraySet& set, const SampleSpec& spec,
                                  const std::string& label_name);

// A copy of these rows of a source.
absl::StatusOr<Source> Materialize(const DataSource& source, const SampleSpec& spec, int64_t rows,
                                   int64_t stride = 1);

// One after another.
Source Concatenate(std::vector<Source> parts);

}  // namespace gradwire
