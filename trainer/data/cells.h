// What the text in a log's cell stands for. Saved models depend on all of it, so it never changes.

#pragma once

#include <optional>

#include "trainer/data/sample_spec.h"

namespace gradwire {

using Cells = absl::Span<const absl::string_view>;

// Divides the entries of a list, as in "a|b".
inline constexpr char kListSeparator = '|';

// Whether a cell has no id: it is empty, or has a database's or a data frame's mark for that. "NA"
// and "None" may be names, and are ids.
bool HasNoId(absl::string_view cell);
// Whether a cell has no number. Here every usual mark counts.
bool HasNoNumber(absl::string_view cell);

// XXH3-64 of a cell that has no spaces around it. Programs write the same value in several ways, so
// the text is first brought into one form, as docs/click-logs.md says.
uint64_t HashId(absl::string_view cell, char decimal = '.');

// Whether it is a list as Python, Spark or DuckDB writes one, such as "['a', 'b']".
bool IsBracketed(absl::string_view cell);

std::optional<double> NumberOfCell(absl::string_view cell, char decimal);
// A number, or 1 or 0 for true, false, yes or no.
std::optional<double> LabelOfCell(absl::string_view cell, char decimal);

// sign(x) * log(1 + |x|).
double SignedLog(double number);
// Applies the input's transform.
float Transformed(const SampleSpec::Input& input, double number);

}  // namespace gradwire
