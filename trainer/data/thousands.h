// A number such as 1.234 or 1,234 may have decimals or a mark between its thousands.

#pragma once

#include "trainer/data/lines.h"

namespace gradwire {

// "1,234" may be a thousand and more, but "0,234" and "1,23" may not.
bool MayGroupThousands(absl::string_view number, char mark);

// Fails if each point in the sampled rows may group thousands, and a column has both such numbers
// and plain whole ones. Files with commas between their fields come from where points are decimal.
absl::Status CheckPointsAreDecimal(const LineFormat& format, const LineSurvey& survey);

}  // namespace gradwire
