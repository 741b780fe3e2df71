#pragma once

#include <optional>
#include <string>
#include <vector>

#include "common/base/status.h"
#include "trainer/data/data_options.h"

namespace gradwire {

using Fields = std::vector<absl::string_view>;

// Whether the text is one of the ways in which programs and people write that a value is missing.
bool MeansMissing(absl::string_view text);

// Also reads true and false.
std::optional<double> ParseNumber(absl::string_view field, char decimal);

struct KeptLine {
  int64_t number = 0;
  std::string text;
};

// The first 64 rows of CSV that are not blank, or fewer if they are very long.
absl::StatusOr<std::vector<KeptLine>> FirstLines(const std::string& path);

// How one file writes its table.
struct Dialect {
  // Goes by the file's first lines. `known` has the names that its header is expected to have.
  static absl::StatusOr<Dialect> Sniff(const std::string& path, const DataOptions& options,
                                       const Names& known = {});
  // Whether the file is blank, or has only a header of these names.
  static bool HasNoRows(const std::string& path, const Names& names);

  // Whether it has nothing but separators.
  static bool IsBlank(absl::string_view line);
  // Without quotes and surrounding spaces, and without empty fields beyond `columns`.
  void Split(absl::string_view line, Fields& fields) const;
  std::optional<double> Number(absl::string_view field) const {
    return ParseNumber(field, decimal);
  }

  // A space stands for any run of spaces.
  char delimiter = ',';
  char decimal = '.';
  size_t columns = 0;
  // Empty if there is no header.
  Names names;
  std::string header_text;
  // The line of the first row.
  int64_t first_line = 1;
};

}  // namespace gradwire
