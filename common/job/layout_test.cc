#include "common/job/layout.h"

#include <random>

#include "common/base/testing.h"
#include "common/plan/limits.h"
#include "common/plan/transpiler.h"

namespace gradwire {
namespace {

constexpr int kBlocks = 120, kTables = 3;

Pservers WithIds(uint32_t mask) {
  Pservers pservers;
  for (uint32_t id = 0; mask >> id != 0; ++id) {
    if ((mask >> id & 1) == 0) continue;
    pservers.Add()->set_id(id);
    pservers.rbegin()->set_endpoint(absl::StrCat("host:", id + 1));
  }
  return pservers;
}

v1::Plan PlanForOnePserver() {
  v1::Program program;
  program.add_parameters()->set_name("w");
  program.mutable_parameters(0)->add_shape(4 * kBlocks);
  for (int i = 0; i < kTables; ++i) {
    program.add_tables()->set_name(absl::StrCat("t", i));
    program.mutable_tables(i)->set_width(2);
  }
  return Must(Transpile(program, {.block_bytes = 16}));
}

// By pserver id: how many of the blocks or buckets it holds, has gained and has lost.
struct Tally {
  int held = 0, gained = 0, lost = 0;
};

std::map<uint32_t, Tally> Compare(const wire::Layout& old, absl::Span<const uint32_t> old_owners,
                                  const wire::Layout& next, absl::Span<const uint32_t> owners) {
  std::map<uint32_t, Tally> tallies;
  for (size_t i = 0; i < owners.size(); ++i) {
    const uint32_t from = old.pservers(old_owners[i]).id(), to = next.pservers(owners[i]).id();
    ++tallies[to].held;
    tallies[to].gained += from != to;
    tallies[from].lost += from != to;
  }
  return tallies;
}

TEST(LayoutTest, TheLoadStaysEvenAndNoPserverBothGivesAndTakes) {
  std::mt19937 random(1);
  v1::Plan plan = PlanForOnePserver();
  wire::Layout layout = FirstRoster({"host:1"}, 1, 1).layout();
  RecordOwners(plan, layout);
  for (int change = 0; change < 300; ++change) {
    const wire::Layout next = Rebalance(layout, plan, WithIds(1 + random() % 63));
    const auto check = [&](absl::Span<const uint32_t> before, absl::Span<const uint32_t> after) {
      for (const auto& [id, tally] : Compare(layout, before, next, after)) {
        EXPECT_TRUE(tally.gained == 0 || tally.lost == 0) << "change " << change;
        const double even = PositionOf(next, id) ? 1.0 * after.size() / next.pservers_size() : 0;
        EXPECT_NEAR(tally.held, even, 0.99) << "change " << change;
      }
    };
    check(layout.block_owners(), next.block_owners());
    for (int table = 0; table < kTables; ++table) {
      check(absl::MakeSpan(layout.bucket_owners()).subspan(table * kBuckets, kBuckets),
            absl::MakeSpan(next.bucket_owners()).subspan(table * kBuckets, kBuckets));
    }
    ASSERT_OK(ApplyLayout(next, plan));
    RecordOwners(plan, layout = next);
    ASSERT_EQ(layout.SerializeAsString(), next.SerializeAsString());
  }
}

TEST(LayoutTest, RefusesTheLayoutOfAnotherModel) {
  v1::Plan plan = PlanForOnePserver();
  wire::Layout layout = FirstRoster({"host:1"}, 1, 1).layout();
  RecordOwners(plan, layout);
  layout.add_block_owners(0);
  EXPECT_ERROR(ApplyLayout(layout, plan), "other blocks or tables");
}

TEST(RosterTest, AProcessKeepsItsOwnNamesForTheFirstPservers) {
  const auto seen_with = [](const std::vector<std::string>& flags) {
    wire::Roster roster;
    *roster.mutable_layout()->mutable_pservers() = WithIds(0b1110);
    roster.mutable_layout()->mutable_pservers(2)->set_added(true);
    UseOwnAddresses(flags, roster);
    return EndpointsOf(roster.layout());
  };
  EXPECT_THAT(seen_with({"nat:1", "nat:2", "nat:3", "nat:4"}),
              testing::ElementsAre("nat:2", "nat:3", "host:4"));
  // These flags were written after pserver 0 had gone, and name one that has gone since.
  EXPECT_THAT(seen_with({"host:2", "host:3", "host:9"}),
              testing::ElementsAre("host:2", "host:3", "host:4"));
}

}  // namespace
}  // namespace gradwire
