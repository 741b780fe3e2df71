// Finds out which field of a Criteo file's rows holds what.

#pragma once

#include "trainer/data/data_options.h"
#include "trainer/data/dialect.h"

namespace gradwire::criteo {

// A row's features are numbered from 0: first the numbers, and then the categories.
inline constexpr int kNumbers = 13, kCategories = 26, kFeatures = kNumbers + kCategories;
// What else a field may hold.
inline constexpr int kLabel = -1, kIgnored = -2;

// "I1" to "I13", and "C1" to "C26".
std::string FeatureName(int feature);

// A tab, a semicolon or a comma.
char DelimiterOf(absl::string_view line);

struct FileLayout {
  Dialect dialect;
  // What each field holds.
  std::vector<int> roles;
};

// A header's names decide, if they are the usual ones or the `known` ones. Otherwise the fields are
// in the usual order, and `known` gets the header's names for the features if it had none.
absl::StatusOr<FileLayout> FindLayout(const std::string& path, std::optional<bool> header,
                                      bool labelled, Names& known);

// Whether the line is a row or a header, and not a blank or a comment.
bool HasFields(absl::string_view line);

}  // namespace gradwire::criteo
