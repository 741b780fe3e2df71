// A failure prints its seed. To run only that seed, or more of them:
//   bazel test //tests/simulation:simulation_test --test_env=FIRST_SEED=123 --test_env=SEEDS=1
// With --test_env=TRACE=1 it also prints what each process does.

#pragma once

#include <unistd.h>

#include <bit>
#include <csignal>
#include <cstdlib>

#include "common/base/random.h"
#include "common/base/testing.h"
#include "tests/simulation/relaxed.h"
#include "tests/simulation/simulator.h"

namespace gradwire::simulation {

inline constexpr Faults kBadNetwork{.loss = 0.02, .duplication = 0.1, .reordering = true};

inline void ForEachSeed(const std::function<void(uint64_t)>& check) {
  const auto setting = [](const char* name, uint64_t fallback) {
    const char* text = std::getenv(name);
    return text ? std::strtoull(text, nullptr, 10) : fallback;
  };
  const uint64_t first = setting("FIRST_SEED", 0), count = setting("SEEDS", 1000);
  for (uint64_t seed = first; seed < first + count && !testing::Test::HasFailure(); ++seed) {
    static std::string hint;
    SCOPED_TRACE(hint = absl::StrCat("FIRST_SEED=", seed));
    for (const int crash : {SIGABRT, SIGSEGV}) {
      std::signal(crash, [](int) {
        std::ignore = write(STDERR_FILENO, hint.data(), hint.size());
        _exit(1);
      });
    }
    check(seed);
  }
}

inline void ForEachSeed(const std::function<void(const Scenario&, uint64_t)>& check,
                        Scenario::Kind kind = Scenario::kAny) {
  ForEachSeed([&](uint64_t seed) { check(Scenario(seed, kind), seed); });
}

// Another stream of choices than the run's own.
inline Timeline DiceOf(uint64_t seed) { return Timeline(~seed); }

// With kBadNetwork as well, a job would too often run out of time between its troubles.
inline Faults NetworkOf(Timeline& dice) {
  return dice.Chance(0.5) ? Faults{.loss = 0.004, .duplication = 0.1, .reordering = true}
                          : Faults();
}

using Kinds = std::vector<Trouble::Kind>;

inline Kinds Harms() {
  return {Trouble::kKill,   Trouble::kKill,      Trouble::kKill,     Trouble::kKillWhileWriting,
          Trouble::kFreeze, Trouble::kPartition, Trouble::kPowerCut, Trouble::kPserversApart,
          Trouble::kDamage};
}

// Within `span` of the time by which all have booted.
Trouble Draw(Timeline& dice, const auto& scenario, const Kinds& kinds, bool pserver, int span_ms) {
  Trouble trouble{kinds[dice.Below(kinds.size())]};
  trouble.pserver = pserver && trouble.kind != Trouble::kPartition;
  trouble.index = dice.Below(trouble.pserver ? scenario.plan.pservers_size() : scenario.trainers);
  trouble.other = dice.Below(scenario.plan.pservers_size());
  trouble.at = absl::Milliseconds(200 + dice.Below(span_ms));
  trouble.length = absl::Milliseconds(dice.Below(dice.Chance(0.5) ? 500 : 8000));
  return trouble;
}

// A move to some of five pservers, with at least `copies` of them.
Trouble DrawMove(Timeline& dice, const auto& scenario, uint32_t copies, int span_ms) {
  Trouble move = Draw(dice, scenario, {Trouble::kMove}, true, span_ms);
  do {
    move.other = dice.Below(32);
  } while (std::popcount(move.other) < int(copies));
  return move;
}

Trouble DrawChange(Timeline& dice, const auto& scenario, const Kinds& kinds, uint32_t copies,
                   int span_ms) {
  if (kinds.empty() || dice.Chance(0.35)) return DrawMove(dice, scenario, copies, span_ms);
  return Draw(dice, scenario, kinds, false, span_ms);
}

// Each change is followed by harm often enough that the harm falls into it.
void AddChangesAndHarms(Timeline& dice, const auto& scenario, const Kinds& changes, uint32_t copies,
                        Troubles& troubles) {
  for (int i = 0, count = 1 + dice.Below(5); i < count; ++i) {
    const Trouble change = DrawChange(dice, scenario, changes, copies, 600 * count);
    troubles.list.push_back(change);
    for (int harms = dice.Below(3); harms > 0; --harms) {
      Trouble harm = Draw(dice, scenario, Harms(), dice.Chance(0.5), 600 * count);
      harm.index = dice.Below(8);
      if (dice.Chance(0.7)) harm.at = change.at + absl::Milliseconds(dice.Below(900));
      troubles.list.push_back(harm);
    }
  }
}

inline void ExpectRecovery(const SyncResult& result) {
  EXPECT_EQ(result.deviation, "");
  EXPECT_TRUE(result.reached_the_end);
  EXPECT_FALSE(result.hangs);
}

inline void ExpectSuccess(const Result& result) {
  EXPECT_EQ(result.deviation, "");
  EXPECT_THAT(result.pservers, testing::Each(absl::OkStatus()));
  EXPECT_THAT(result.trainers, testing::Each(absl::OkStatus()));
}

}  // namespace gradwire::simulation
