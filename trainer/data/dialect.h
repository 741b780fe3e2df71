#pragma once

#include <optional>
#include <string>
#include <vector>

#include "common/base/status.h"

namespace gradwire {

using Fields = std::vector<absl::string_view>;

// The names that mark a column as the label, in order of preference.
inline constexpr const char* kLabelNames[] = {"label", "labels", "target", "targets", "class"};

// How one file writes its table.
struct Dialect {
  // From the file's first lines. `header` is the flag.
  static absl::StatusOr<Dialect> Sniff(const std::string& path, std::optional<bool> header);

  // Whether it has nothing but separators.
  static bool IsBlank(absl::string_view line);
  // Without quotes and surrounding spaces, and without empty fields beyond `columns`.
  void Split(absl::string_view line, Fields& fields) const;
  // Also reads true and false.
  std::optional<double> Number(absl::string_view field) const;

  // A space stands for any run of spaces.
  char delimiter = ',';
  char decimal = '.';
  size_t columns = 0;
  // Empty if there is no header.
  std::vector<std::string> names;
  // The line of the first row.
  int64_t first_line = 1;
};

}  // namespace gradwire
