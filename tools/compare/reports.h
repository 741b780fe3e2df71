#pragma once

#include <string>

#include "tools/compare/comparison.h"

namespace gradwire {

// A table of the steps, the largest differences, and PASS or FAIL.
std::string TextReport(const Comparison& comparison);

// The last line of the text report.
std::string Verdict(const Comparison& comparison);

// One page with the curves, which needs no other file and no script. `command` is what was run.
std::string HtmlReport(const Comparison& comparison, const std::string& command);

}  // namespace gradwire
