#include "absl/strings/str_format.h"
#include "tools/compare/reports.h"

namespace gradwire {
namespace {

std::string LossTable(const Comparison& comparison) {
  if (comparison.steps.empty())
    return "The runs gave no losses, so only the weights are compared.\n";
  std::string text = "step   local loss  distributed  difference\n";
  for (const Comparison::Step& step : comparison.steps) {
    absl::StrAppendFormat(&text, "%4d  %11.7f  %11.7f  %10.1e\n", step.step, step.local,
                          step.distributed, step.difference);
  }
  absl::StrAppendFormat(&text, "largest loss difference:   %.1e at step %d\n",
                        comparison.worst_step().difference, comparison.worst_step().step);
  return text;
}

}  // namespace

std::string Verdict(const Comparison& comparison) {
  if (comparison.exact) {
    return comparison.passed()
               ? "PASS: the runs have the same bits"
               : "FAIL: with --slices the runs must have the same bits, and they do not";
  }
  return comparison.passed()
             ? absl::StrCat("PASS: every ", comparison.steps.empty() ? "" : "loss and every ",
                            "weight is within ", comparison.delta)
             : absl::StrCat("FAIL: the runs differ by more than ", comparison.delta);
}

std::string TextReport(const Comparison& comparison) {
  std::string text = LossTable(comparison);
  absl::StrAppendFormat(&text, "largest weight difference: %.1e in %s\n",
                        comparison.worst_tensor().difference, comparison.worst_tensor().name);
  return text + Verdict(comparison);
}

}  // namespace gradwire
