#include "tools/compare/comparison.h"

#include <cmath>

#include "common/base/testing.h"
#include "tools/compare/reports.h"

namespace gradwire {
namespace {

using testing::HasSubstr;
using testing::Not;

struct ComparisonTest : testing::Test {
  Comparison Run() { return Must(Compare(local, distributed, 0.25)); }

  RunResult local{{{1, 2.0}, {2, 1.5}, {3, 1.0}}, {{"a", {{2}, {1, 2}}}, {"<b>", {{1}, {3}}}}};
  RunResult distributed = local;
};

TEST_F(ComparisonTest, PassesUpToTheLimit) {
  distributed.losses[2] = 1.75;
  EXPECT_TRUE(Run().passed());
  distributed.losses[2] = 1.76;
  EXPECT_FALSE(Run().passed());
  EXPECT_THAT(TextReport(Run()), HasSubstr("2.6e-01 at step 2"));
}

TEST_F(ComparisonTest, WeightsAloneCanFailIt) {
  distributed.weights["a"].values[1] = 3;
  EXPECT_THAT(TextReport(Run()), HasSubstr("1.0e+00 in a\nFAIL"));
}

TEST_F(ComparisonTest, NanNeverPasses) {
  local.weights["a"].values[0] = distributed.weights["a"].values[0] = NAN;
  EXPECT_FALSE(Run().passed());
}

TEST_F(ComparisonTest, RefusesRunsOfDifferentForm) {
  distributed.weights["a"].shape = {1, 2};
  EXPECT_ERROR(Compare(local, distributed, 1), "tensor a is [2] in the local run");
  distributed.losses.erase(3);
  EXPECT_ERROR(Compare(local, distributed, 1), "only the local run has step 3");
  EXPECT_ERROR(Compare({}, {}, 1), "no step");
}

TEST_F(ComparisonTest, ThePageEscapesNamesAndPlotsOnlyNumbers) {
  distributed.losses[2] = NAN;
  const std::string page = HtmlReport(Run(), "a && b");
  EXPECT_THAT(page, HasSubstr("<td>&lt;b&gt;"));
  EXPECT_THAT(page, HasSubstr("a &amp;&amp; b"));
  EXPECT_THAT(page, Not(testing::ContainsRegex("[\",]-?(nan|inf)")));
}

}  // namespace
}  // namespace gradwire
