#include "tests/simulation/seeds.h"

namespace gradwire::simulation {
namespace {

TEST(SimulationTest, EqualsTheSequentialModel) {
  ForEachSeed(
      [](const Scenario& scenario, uint64_t seed) { ExpectSuccess(Simulate(scenario, seed, {})); });
}

TEST(SimulationTest, LossDuplicationAndReorderingChangeNoBit) {
  ForEachSeed([](const Scenario& scenario, uint64_t seed) {
    ExpectSuccess(
        Simulate(scenario, seed,
                 {.faults = kBadNetwork, .checkpoints = seed % 2 == 0, .scripts = seed % 3 == 0}));
  });
}

TEST(SimulationTest, ACrashEndsEveryoneAndIsNamed) {
  ForEachSeed([](const Scenario& scenario, uint64_t seed) {
    Trouble crash{.kind = RandomAt(seed, 2) % 2 ? Trouble::kKill : Trouble::kFreeze,
                  .pserver = RandomAt(seed, 0) % 2 == 0,
                  .at = absl::Milliseconds(200 + RandomAt(seed, 1) % 600)};
    crash.index =
        RandomAt(seed, 3) % (crash.pserver ? scenario.plan.pservers_size() : scenario.trainers);
    const Result result = Simulate(scenario, seed, {seed % 2 ? kBadNetwork : Faults(), {{crash}}});
    EXPECT_EQ(result.deviation, "");

    std::string errors;
    for (const bool pserver : {true, false}) {
      const auto& outcomes = pserver ? result.pservers : result.trainers;
      for (size_t i = 0; i < outcomes.size(); ++i) {
        if (pserver == crash.pserver && i == crash.index) continue;
        ASSERT_TRUE(outcomes[i].has_value())
            << (pserver ? "pserver " : "trainer ") << i << " hangs";
        absl::StrAppend(&errors, outcomes[i].value_or(absl::OkStatus()).message());
      }
    }
    // A crash after the last step may go unnoticed.
    if (errors.empty()) return;
    EXPECT_THAT(errors, testing::HasSubstr(absl::StrCat(crash.pserver ? "pserver " : "trainer ",
                                                        crash.index, " ")));
  });
}

TEST(SimulationTest, ALinkThatNeverCarriesABlockIsNoHang) {
  for (uint64_t seed = 0; seed < 40; ++seed) {
    SCOPED_TRACE(seed);
    const Result result =
        Simulate(Scenario(seed), seed, {{.silence = 1.0 * (seed % 2), .payloads_are_lost = true}});
    EXPECT_THAT(result.pservers, testing::Each(testing::Optional(testing::Ne(absl::OkStatus()))));
    EXPECT_ERROR(result.trainers[0].value_or(absl::OkStatus()),
                 seed % 2 ? "before step 1" : "times with no progress");
  }
}

TEST(SimulationTest, TheScenariosEvictAndExpire) {
  size_t evictions = 0, expiries = 0;
  for (uint64_t seed = 0; seed < 100; ++seed) {
    const Scenario scenario(seed);
    for (const TableModel& table : scenario.tables.back()) {
      evictions += table.evictions;
      expiries += table.expiries;
    }
  }
  EXPECT_GT(std::min(evictions, expiries), 100);
}

TEST(SimulationTest, SspNeverPassesItsBoundAndAppliesEachPartOnce) {
  int reached = 0, all = 0;
  ForEachSeed([&](const Scenario& scenario, uint64_t seed) {
    const RelaxedJob job{scenario.plan.pservers_size(),
                         scenario.trainers,
                         2 * scenario.steps,
                         seed % 4,
                         RandomAt(seed, 0) % 3 != 0,
                         RandomAt(seed, 1) % 2 == 0,
                         {},
                         RandomAt(seed, 2) % 4 == 0};
    const RelaxedResult result = SimulateRelaxed(job, seed, seed % 3 ? kBadNetwork : Faults());
    ExpectSuccess(result);
    EXPECT_LE(result.furthest_ahead, result.reported_staleness);
    EXPECT_LE(result.reported_staleness, job.staleness);
    reached += job.staleness > 0 && result.furthest_ahead == job.staleness;
    ++all;
  });
  // It is no sync in disguise.
  EXPECT_GE(reached, all / 5);
}

TEST(SimulationTest, AsyncRunsAheadAndItsTotalsAreExact) {
  const RelaxedResult result = SimulateRelaxed({2, 2, 10'000}, 1, kBadNetwork);
  ExpectSuccess(result);
  EXPECT_GT(result.furthest_ahead, 3);
  EXPECT_GT(result.parts.at(0), 2 * result.parts.at(1));
}

TEST(SimulationTest, NoticesAWrongResult) {
  Scenario scenario(3);
  scenario.versions.back()[0][0] += 1e-6f;
  EXPECT_NE(Simulate(scenario, 3, {}).deviation, "");
}

}  // namespace
}  // namespace gradwire::simulation
