// Jobs whose trainers and pservers change while they run.

#include "common/base/report.h"
#include "tests/simulation/seeds.h"

namespace gradwire::simulation {
namespace {

Kinds TrainerChanges() {
  return {Trouble::kJoin, Trouble::kJoin, Trouble::kTerminate, Trouble::kShrink};
}

// Without checkpoints, a last trainer ignores its signal here, so every job comes to its end.
SyncJob DrawJob(Timeline& dice, const Scenario& scenario) {
  SyncJob job{NetworkOf(dice), {.restarts = true}};
  job.replicas = 1 + dice.Below(std::min(dice.Chance(0.5) ? 1 : 3, scenario.plan.pservers_size()));
  job.checkpoints = dice.Chance(0.6);
  job.scripts = !scenario.sliced && dice.Chance(0.5);
  job.trainers = 1 + dice.Below(std::min(4u, scenario.trainers));
  return job;
}

struct Tally {
  void Add(const Result& result) {
    ++runs;
    trainer_changes += result.trainer_changes;
    moves += result.moves;
    setbacks += result.setbacks;
  }

  int runs = 0, trainer_changes = 0, moves = 0, setbacks = 0;
};

TEST(ResizeTest, NoChangeAndNoTroubleChangesABit) {
  Tally tally;
  const auto check = [&](const Scenario& any, uint64_t seed) {
    // A job with no slices can change only its pservers.
    const Scenario::Kind unsliced = seed % 8 == 0 ? Scenario::kLong : Scenario::kCarrying;
    const Scenario scenario = seed % 4 == 0 ? Scenario(seed, unsliced) : any;
    Timeline dice = DiceOf(seed);
    SyncJob job = DrawJob(dice, scenario);
    Kinds changes = TrainerChanges();
    changes.push_back(Trouble::kLose);
    AddChangesAndHarms(dice, scenario, scenario.sliced ? changes : Kinds(), job.replicas,
                       job.troubles);
    const SyncResult result = Simulate(scenario, seed, job);
    ExpectRecovery(result);
    for (const auto& [step, hashes] : result.hashes) EXPECT_THAT(hashes, testing::SizeIs(1));
    tally.Add(result);
  };
  ForEachSeed(check, Scenario::kSliced);
  Print(absl::StrCat(tally.runs, " jobs had ", tally.trainer_changes, " changes of trainers and ",
                     tally.moves, " of pservers, of which ", tally.setbacks, " undid another"));
  EXPECT_GE(std::min(tally.trainer_changes, tally.moves), tally.runs / 5);
  EXPECT_GE(tally.setbacks, tally.runs / 500);
}

TEST(ResizeTest, AChangeCostsNoStepAndNoRestartAndKeepsTheHash) {
  Tally tally;
  const auto check = [&](const Scenario& any, uint64_t seed) {
    const Scenario scenario = seed % 4 == 0 ? Scenario(seed, Scenario::kLong) : any;
    Timeline dice = DiceOf(seed);
    SyncJob job = DrawJob(dice, scenario);
    job.faults = {};
    const SyncResult plain = Simulate(scenario, seed, job);
    for (int i = 0; i < 3; ++i) {
      const Kinds changes = scenario.sliced ? Kinds{Trouble::kJoin, Trouble::kTerminate} : Kinds();
      job.troubles.list.push_back(DrawChange(dice, scenario, changes, job.replicas, 1500));
      job.troubles.list.back().at += plain.began;
    }
    const SyncResult result = Simulate(scenario, seed, job);
    ExpectRecovery(result);
    EXPECT_EQ(result.rollbacks + result.restores + result.setbacks, 0);
    for (const auto& [step, hashes] : result.hashes) {
      if (plain.hashes.contains(step)) {
        EXPECT_EQ(hashes, plain.hashes.at(step));
      }
    }
    tally.Add(result);
  };
  ForEachSeed(check, Scenario::kSliced);
  EXPECT_GE(tally.moves, tally.runs / 5);
}

TEST(ResizeTest, ALeadThatWakesLateNeverGoesOnBesideItsSuccessor) {
  const auto check = [](const Scenario& scenario, uint64_t seed) {
    Timeline dice = DiceOf(seed);
    SyncJob job = DrawJob(dice, scenario);
    job.replicas = job.trainers = 1;
    Trouble move = Draw(dice, scenario, {Trouble::kMove}, true, 400);
    move.other = 1 << scenario.plan.pservers_size();
    const Trouble freeze{Trouble::kFreeze, false, 0, move.at + absl::Milliseconds(dice.Below(1200)),
                         absl::Milliseconds(3000 + dice.Below(3000))};
    job.troubles.list = {move, freeze};
    ExpectRecovery(Simulate(scenario, seed, job));
  };
  ForEachSeed(check, Scenario::kSliced);
}

TEST(ResizeTest, AMoveLosesNoStepToAKilledTrainerOrNewPserver) {
  const auto check = [](const Scenario& scenario, uint64_t seed) {
    Timeline dice = DiceOf(seed);
    SyncJob job = DrawJob(dice, scenario);
    job.replicas = 1;
    const uint32_t old = scenario.plan.pservers_size();
    Trouble move = Draw(dice, scenario, {Trouble::kMove}, true, 600);
    move.other = (2 << old) - 1;
    Trouble kill = Draw(dice, scenario, {Trouble::kKill}, false, 1);
    kill.at = move.at + absl::Milliseconds(dice.Below(900));
    if (dice.Chance(0.5))
      kill = {Trouble::kKillWhileMoving, true, old, move.at + absl::Milliseconds(1)};
    job.troubles.list = {move, kill};
    const SyncResult result = Simulate(scenario, seed, job);
    ExpectRecovery(result);
    EXPECT_EQ(result.rollbacks + result.restores, 0);
  };
  ForEachSeed(check, Scenario::kSliced);
}

TEST(ResizeTest, ARelaxedJobAppliesEachPartOnce) {
  Tally tally;
  const auto check = [&](const Scenario& scenario, uint64_t seed) {
    Timeline dice = DiceOf(seed);
    RelaxedJob job{.pservers = scenario.plan.pservers_size(),
                   .trainers = uint32_t(1 + dice.Below(std::min(4u, scenario.trainers))),
                   .steps = 2 * scenario.steps,
                   .staleness = dice.Chance(0.3) ? UINT64_MAX : dice.Below(3),
                   .clips = dice.Chance(0.5),
                   .troubles = {.restarts = true},
                   .checkpoints = dice.Chance(0.5),
                   .slices = scenario.trainers};
    Kinds changes = TrainerChanges();
    changes.push_back(Trouble::kLose);
    AddChangesAndHarms(dice, scenario, changes, 1, job.troubles);
    const RelaxedResult result = SimulateRelaxed(job, seed, NetworkOf(dice));
    EXPECT_EQ(result.deviation, "");
    EXPECT_TRUE(result.concluded.has_value());
    EXPECT_FALSE(result.hangs);
    tally.Add(result);
  };
  ForEachSeed(check, Scenario::kSliced);
  EXPECT_GE(std::min(tally.trainer_changes, tally.moves), tally.runs / 5);
}

}  // namespace
}  // namespace gradwire::simulation
