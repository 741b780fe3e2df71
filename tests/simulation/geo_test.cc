// Jobs in mode geo, beside a sequential model of its formulas.

#include "tests/simulation/geo.h"

#include "tests/simulation/seeds.h"

namespace gradwire::simulation {
namespace {

using testing::SizeIs;

void ForEachJob(bool steady,
                const std::function<void(const GeoScenario&, GeoJob, Timeline&, uint64_t)>& check) {
  ForEachSeed([&](uint64_t seed) {
    const GeoScenario scenario(seed, steady);
    Timeline dice = DiceOf(seed);
    GeoJob job{NetworkOf(dice), {.restarts = true}};
    job.replicas = 1 + dice.Below(std::min(2, scenario.plan.pservers_size()));
    job.checkpoints = dice.Chance(0.7);
    check(scenario, job, dice, seed);
  });
}

void ExpectEnd(const GeoResult& result) {
  EXPECT_EQ(result.deviation, "");
  EXPECT_TRUE(result.values.has_value());
  EXPECT_FALSE(result.hangs);
}

TEST(GeoTest, EveryTrainerSeesTheSequentialModel) {
  ForEachJob(false, [](const GeoScenario& scenario, GeoJob job, Timeline&, uint64_t seed) {
    job.troubles = {};
    const GeoResult result = SimulateGeo(scenario, seed, job);
    ExpectEnd(result);
    ExpectSuccess(result);
  });
}

TEST(GeoTest, NoTroubleAndNoMoveChangesABit) {
  int runs = 0, restores = 0, moves = 0;
  ForEachJob(false, [&](const GeoScenario& scenario, GeoJob job, Timeline& dice, uint64_t seed) {
    for (int i = 0, count = 1 + dice.Below(5); i < count; ++i) {
      job.troubles.list.push_back(
          dice.Chance(0.2) ? DrawMove(dice, scenario, job.replicas, 800 * count)
                           : Draw(dice, scenario, Harms(), dice.Chance(0.5), 800 * count));
    }
    const GeoResult result = SimulateGeo(scenario, seed, job);
    ExpectEnd(result);
    ++runs;
    restores += result.restores;
    moves += result.moves;
  });
  EXPECT_GE(std::min(restores, moves), runs / 20);
}

TEST(GeoTest, AJobThatIsStoppedResumesWithTheSameBits) {
  int runs = 0, early = 0;
  ForEachJob(false, [&](const GeoScenario& scenario, GeoJob job, Timeline& dice, uint64_t seed) {
    const Trouble signal = Draw(dice, scenario, {Trouble::kTerminate}, false, 600);
    job = {job.faults, {{signal}}, job.replicas, true};
    const GeoResult stopped = SimulateGeo(scenario, seed, job);
    ExpectSuccess(stopped);
    ASSERT_THAT(stopped.last_steps, SizeIs(1));
    ++runs;
    if (stopped.values) return;
    ++early;
    const GeoResult resumed =
        SimulateGeo(scenario, seed, {job.faults, {}, job.replicas, true, stopped.volume});
    ExpectEnd(resumed);
    EXPECT_EQ(resumed.restores, resumed.starts);
  });
  EXPECT_GE(early, runs / 10);
}

// The other trainers of a steady job make the same steps, so the result shows if they lose any.
TEST(GeoTest, ATrainerThatLeavesOrIsLostCostsTheOthersNoStep) {
  int runs = 0, changes = 0;
  ForEachJob(true, [&](const GeoScenario& scenario, GeoJob job, Timeline& dice, uint64_t seed) {
    job.faults = {};
    // A trainer that has heard of a checkpoint by the clock may be the only one to.
    job.checkpoints &= seed % 11 >= 3;
    const GeoResult plain = SimulateGeo(scenario, seed, job);
    Trouble trouble = Draw(dice, scenario, {Trouble::kLose, Trouble::kTerminate}, false, 400);
    trouble.at += plain.began - absl::Milliseconds(200);
    if (trouble.kind == Trouble::kLose) trouble.index = 1 + dice.Below(scenario.trainers - 1);
    job.troubles.list = {trouble};
    const GeoResult result = SimulateGeo(scenario, seed, job);
    ExpectEnd(result);
    EXPECT_EQ(result.starts, 1);
    EXPECT_THAT(result.values, testing::Optional(testing::Pointwise(testing::FloatNear(1e-3),
                                                                    plain.values.value())));
    ++runs;
    changes += result.trainer_changes;
  });
  EXPECT_GE(changes, runs / 4);
}

TEST(GeoTest, TrainersThatComeAndGoEndWithOneModel) {
  int runs = 0, changes = 0;
  ForEachJob(true, [&](const GeoScenario& scenario, GeoJob job, Timeline& dice, uint64_t seed) {
    const std::vector<Trouble::Kind> kinds = {Trouble::kJoin, Trouble::kJoin, Trouble::kTerminate,
                                              Trouble::kShrink, Trouble::kLose};
    AddChangesAndHarms(dice, scenario, kinds, job.replicas, job.troubles);
    const GeoResult result = SimulateGeo(scenario, seed, job);
    EXPECT_EQ(result.deviation, "");
    EXPECT_FALSE(result.last_steps.empty());
    EXPECT_FALSE(result.hangs);
    ++runs;
    changes += result.trainer_changes;
  });
  EXPECT_GE(changes, runs / 5);
}

}  // namespace
}  // namespace gradwire::simulation
