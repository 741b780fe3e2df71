#include "tests/simulation/seeds.h"

namespace gradwire::simulation {
namespace {

SyncResult SimulateAnyTrouble(const Scenario& scenario, uint64_t seed) {
  Timeline dice = DiceOf(seed);
  SyncJob job{NetworkOf(dice), {.restarts = true}};
  job.replicas = 1 + dice.Below(std::min(3, scenario.plan.pservers_size()));
  job.checkpoints = dice.Chance(0.7);
  job.scripts = dice.Chance(0.25);
  for (int i = 0, count = 1 + dice.Below(5); i < count; ++i) {
    job.troubles.list.push_back(Draw(dice, scenario, Harms(), dice.Chance(0.5), 1200 * count));
  }
  return Simulate(scenario, seed, job);
}

TEST(RecoveryTest, NoTroubleChangesABit) {
  int runs = 0, restores = 0, resyncs = 0, on_disk = 0, incremental = 0;
  ForEachSeed([&](const Scenario& scenario, uint64_t seed) {
    const SyncResult result = SimulateAnyTrouble(scenario, seed);
    ExpectRecovery(result);
    ++runs;
    restores += result.restores;
    resyncs += result.resyncs;
    on_disk += result.disk_reads > 0;
    incremental += result.has_increment;
  });
  EXPECT_GE(std::min({restores, resyncs, on_disk, incremental}), runs / 50);
}

TEST(RecoveryTest, NoTroubleChangesABitOfTheCarriedErrors) {
  int runs = 0, restores = 0;
  const auto check = [&](const Scenario& scenario, uint64_t seed) {
    const SyncResult result = SimulateAnyTrouble(scenario, seed);
    ExpectRecovery(result);
    ++runs;
    restores += result.restores;
  };
  ForEachSeed(check, Scenario::kCarrying);
  EXPECT_GE(restores, runs / 20);
}

// A frozen script's successor may reach only replicas that have just caught up.
TEST(RecoveryTest, AScriptNeverJoinsInTheMiddleOfAJob) {
  const auto check = [](const Scenario& scenario, uint64_t seed) {
    if (scenario.plan.pservers_size() != 2) return;
    Timeline dice = DiceOf(seed);
    const Trouble kill = Draw(dice, scenario, {Trouble::kKill}, true, 800);
    // The lead is held up, so that the other's successor is there before the lead's next commit.
    const Trouble delay{Trouble::kFreeze, false, 0, kill.at, absl::Milliseconds(dice.Below(900))};
    const Trouble freeze{Trouble::kFreeze, false, 1, kill.at + absl::Milliseconds(dice.Below(200)),
                         absl::Seconds(8)};
    ExpectRecovery(Simulate(scenario, seed, {{}, {{kill, delay, freeze}, true}, 2, true, true}));
  };
  // That is rare, and happens with this seed.
  check(Scenario(2914, Scenario::kLong), 2914);
  ForEachSeed(check, Scenario::kLong);
}

TEST(RecoveryTest, APserverThatFindsDamageSendsTheJobToTheCheckpointBefore) {
  int runs = 0, damages = 0;
  ForEachSeed([&](const Scenario& scenario, uint64_t seed) {
    Timeline dice = DiceOf(seed);
    const Trouble damage = Draw(dice, scenario, {Trouble::kDamage}, true, 1500);
    Trouble kill = damage;
    kill.kind = Trouble::kKill;
    const SyncResult result =
        Simulate(scenario, seed, {{}, {{damage, kill}, true}, 1, true, seed % 2 == 0});
    ExpectRecovery(result);
    ++runs;
    damages += result.damages;
  });
  EXPECT_GE(damages, runs / 50);
}

TEST(RecoveryTest, AStopRequestToAnyProcessEndsAllAtOneStepWithACheckpoint) {
  int runs = 0, early = 0;
  ForEachSeed([&](const Scenario& scenario, uint64_t seed) {
    Timeline dice = DiceOf(seed);
    const Trouble signal = Draw(dice, scenario, {Trouble::kTerminate}, dice.Chance(0.5), 800);
    SyncJob job{NetworkOf(dice), {{signal}}, 1, true, dice.Chance(0.5)};
    const SyncResult result = Simulate(scenario, seed, job);
    // A pserver that is told before the job has begun leaves at once.
    if (signal.pserver && (result.began >= signal.at || result.began == absl::ZeroDuration()))
      return;
    ExpectSuccess(result);
    EXPECT_THAT(result.last_steps, testing::ElementsAre(result.last_checkpoint));
    ++runs;
    early += result.last_checkpoint < scenario.steps;

    const RelaxedResult relaxed = SimulateRelaxed(
        {scenario.plan.pservers_size(),
         scenario.trainers,
         500,
         seed % 3,
         true,
         false,
         {{{Trouble::kTerminate, signal.pserver, signal.index, signal.at + absl::Seconds(2)}}},
         true},
        seed, {});
    ExpectSuccess(relaxed);
    EXPECT_THAT(relaxed.concluded, testing::Optional(testing::Lt(500)));
  });
  EXPECT_GE(early, runs / 10);
}

// The trainers count their own steps, and one of several may have few.
RelaxedJob RelaxedScripts(Timeline& dice, const Scenario& scenario, uint64_t steps) {
  RelaxedJob job{.pservers = scenario.plan.pservers_size(),
                 .trainers = scenario.trainers,
                 .steps = steps,
                 .staleness = dice.Chance(0.5) ? UINT64_MAX : dice.Below(3),
                 .claims = false,
                 .checkpoints = true};
  if (job.trainers > 1 && dice.Chance(0.5)) job.early_trainer = dice.Below(job.trainers);
  job.early_steps = dice.Below(std::min<uint64_t>(steps + 1, 8));
  return job;
}

TEST(RecoveryTest, RelaxedScriptsStopAfterWholeSteps) {
  ForEachSeed([](const Scenario& scenario, uint64_t seed) {
    Timeline dice = DiceOf(seed);
    RelaxedJob job = RelaxedScripts(dice, scenario, 500);
    Trouble signal = Draw(dice, scenario, {Trouble::kTerminate}, dice.Chance(0.5), 800);
    signal.at += absl::Seconds(2);
    // A trainer that has finished makes no commit that could carry the request.
    signal.pserver |= signal.index == job.early_trainer;
    job.troubles.list = {signal};
    const RelaxedResult result =
        SimulateRelaxed(job, seed, signal.pserver ? Faults() : NetworkOf(dice));
    ExpectSuccess(result);
    ASSERT_THAT(result.concluded, testing::Optional(testing::Lt(500)));
    for (uint32_t trainer = 0; trainer < job.trainers; ++trainer)
      EXPECT_EQ(result.parts.at(trainer), job.StepsOf(trainer, result.concluded.value_or(0)));
  });
}

TEST(RecoveryTest, RelaxedScriptsResumeWithTheirOwnStates) {
  ForEachSeed([](const Scenario& scenario, uint64_t seed) {
    Timeline dice = DiceOf(seed);
    RelaxedJob job = RelaxedScripts(dice, scenario, 3 * scenario.steps);
    job.troubles.restarts = true;
    for (int i = 0; i < 2; ++i)
      job.troubles.list.push_back(Draw(dice, scenario, {Trouble::kKill}, dice.Chance(0.3), 6000));
    const RelaxedResult result = SimulateRelaxed(job, seed, NetworkOf(dice));
    EXPECT_EQ(result.deviation, "");
    EXPECT_EQ(result.concluded, job.steps);
    EXPECT_FALSE(result.hangs);
  });
}

TEST(RecoveryTest, AKilledTrainerCostsNoStep) {
  ForEachSeed([](const Scenario& scenario, uint64_t seed) {
    Timeline dice = DiceOf(seed);
    SyncJob job{NetworkOf(dice), {.restarts = true}};
    for (int i = 0; i < 3; ++i)
      job.troubles.list.push_back(Draw(dice, scenario, {Trouble::kKill}, false, 2000));
    const SyncResult result = Simulate(scenario, seed, job);
    ExpectRecovery(result);
    EXPECT_EQ(result.rollbacks, 0);
  });
}

TEST(RecoveryTest, AReplacedTrainerCanDoNoHarm) {
  ForEachSeed([](const Scenario& scenario, uint64_t seed) {
    Timeline dice = DiceOf(seed);
    Trouble freeze = Draw(dice, scenario, {Trouble::kFreeze}, false, 800);
    freeze.length = kTimeout / 2 + absl::Milliseconds(dice.Below(1500));
    ExpectRecovery(Simulate(scenario, seed, {kBadNetwork, {{freeze}, true}}));
  });
}

TEST(RecoveryTest, WithReplicasNoTrainerNoticesAKilledOrFrozenPserver) {
  ForEachSeed([](const Scenario& scenario, uint64_t seed) {
    if (scenario.plan.pservers_size() < 2) return;
    Timeline dice = DiceOf(seed);
    Trouble trouble = Draw(dice, scenario, {Trouble::kKill, Trouble::kFreeze}, true, 1500);
    trouble.at += absl::Milliseconds(800);
    const SyncResult result = Simulate(scenario, seed, {{}, {{trouble}, dice.Chance(0.5)}, 2});
    if (result.began > trouble.at || result.began == absl::ZeroDuration()) return;
    ExpectRecovery(result);
    EXPECT_EQ(result.rejoins, 0);
    EXPECT_EQ(result.rollbacks, 0);
    EXPECT_THAT(result.trainers[0], testing::Optional(absl::OkStatus()));
  });
}

TEST(RecoveryTest, ALostTrainersPartsAreAppliedOnce) {
  ForEachSeed([](const Scenario& scenario, uint64_t seed) {
    Timeline dice = DiceOf(seed);
    RelaxedJob job{scenario.plan.pservers_size(),
                   scenario.trainers,
                   2 * scenario.steps,
                   dice.Chance(0.3) ? UINT64_MAX : dice.Below(3),
                   true,
                   dice.Chance(0.5)};
    job.troubles.restarts = dice.Chance(0.5);
    job.checkpoints = dice.Chance(0.5);
    for (int i = 0; i < 3; ++i) {
      Trouble kill =
          Draw(dice, scenario, {Trouble::kKill}, job.troubles.restarts && dice.Chance(0.2), 2000);
      kill.at += absl::Milliseconds(job.troubles.restarts ? 0 : 1500);
      if (kill.index != 0 || job.troubles.restarts) job.troubles.list.push_back(kill);
    }
    const RelaxedResult result =
        SimulateRelaxed(job, seed, job.troubles.restarts ? NetworkOf(dice) : Faults());
    EXPECT_EQ(result.deviation, "");
    EXPECT_EQ(result.concluded, job.steps);
    EXPECT_FALSE(result.hangs);
  });
}

}  // namespace
}  // namespace gradwire::simulation
