#include "trainer/coordinator/decision.h"

#include "common/base/testing.h"
#include "common/job/roster.h"

namespace gradwire {
namespace {

using testing::ElementsAre;
using testing::IsEmpty;
using wire::ClusterView;

ReplicaStatus Unreachable() { return {.unreachable = true}; }

ReplicaStatus Holding(uint64_t oldest, uint64_t newest, uint64_t touched, uint64_t generation = 5) {
  ReplicaStatus replica;
  replica.report.set_members(9);
  replica.report.set_generation(generation);
  replica.report.set_oldest(oldest);
  replica.report.set_newest(newest);
  replica.report.set_touched(touched);
  return replica;
}

ReplicaStatus Restarted() { return Holding(0, 0, 0, 0); }

ReplicaStatus AwaitingHandover(ReplicaStatus replica = Restarted()) {
  replica.report.set_awaits_handover(true);
  return replica;
}

// The job has two pservers. With four replicas, 0 and 2 are of partition 0, and 1 and 3 of 1.
wire::Roster RosterFor(size_t replicas) { return FirstRoster({"a:1", "b:1"}, 3, replicas / 2); }

Decision Decide(const std::vector<ReplicaStatus>& replicas, bool rejoins = true) {
  return DecideView(RosterFor(replicas.size()), 0, rejoins, replicas);
}

// The job has paused at version 7 of generation 5.
Decision DecideAfterPause(const std::vector<ReplicaStatus>& replicas) {
  wire::Roster roster = RosterFor(replicas.size());
  roster.mutable_handover()->set_generation(5);
  roster.mutable_handover()->set_version(7);
  return DecideView(roster, 0, true, replicas);
}

ClusterView ViewOf(const Decision& decision) {
  EXPECT_TRUE(decision.view.has_value()) << decision.waiting_for;
  return decision.view.value_or(ClusterView());
}

TEST(DecisionTest, WaitsUntilEveryReplicaHasHeardFromTheSameTrainers) {
  ReplicaStatus other = Restarted();
  other.report.set_members(11);
  EXPECT_FALSE(Decide({Restarted(), ReplicaStatus()}).view);
  EXPECT_FALSE(Decide({Restarted(), other}).view);
  const ClusterView view = ViewOf(Decide({Restarted(), Restarted()}));
  EXPECT_EQ(view.origin(), ClusterView::ORIGIN_INITIAL);
  EXPECT_OK(ValidateView(view, RosterFor(2), 0));
  EXPECT_THAT(view.trainers(), ElementsAre(0, 1, 2));
}

TEST(DecisionTest, GoesOnFromTheNewestVersionThatAllPartitionsCanServe) {
  const ClusterView view = ViewOf(Decide({Holding(6, 7, 7), Holding(5, 6, 6)}));
  EXPECT_EQ(view.origin(), ClusterView::ORIGIN_LIVE);
  EXPECT_EQ(view.version(), 6);
  EXPECT_EQ(view.generation(), 5);
  EXPECT_THAT(view.out_of_sync(), IsEmpty());
}

TEST(DecisionTest, BeginsANewGenerationIfAPartitionIsLostOrTheTrainersCannotRejoin) {
  for (const Decision& decision :
       {Decide({Holding(6, 7, 7), Restarted()}), Decide({Holding(6, 7, 7), Holding(6, 7, 7, 8)}),
        Decide({Holding(6, 7, 7), Holding(6, 7, 7)}, false)}) {
    EXPECT_EQ(ViewOf(decision).origin(), ClusterView::ORIGIN_INITIAL);
    EXPECT_NE(ViewOf(decision).generation(), 5);
  }
}

TEST(DecisionTest, NeverGoesBackToAVersionThatAPartitionHasDropped) {
  EXPECT_EQ(ViewOf(Decide({Holding(6, 7, 7), Holding(2, 3, 3)})).origin(),
            ClusterView::ORIGIN_INITIAL);
}

TEST(DecisionTest, LeavesOutReplicasThatAreGoneOrCouldDiverge) {
  EXPECT_THAT(ViewOf(Decide({Holding(6, 7, 7), Unreachable(), Unreachable(), Holding(6, 7, 7)}))
                  .out_of_sync(),
              ElementsAre(1, 2));
  // Both replicas of partition 0 have begun step 8, and one of partition 1 has.
  EXPECT_THAT(
      ViewOf(Decide({Holding(7, 7, 8), Holding(7, 7, 8), Holding(7, 7, 8), Holding(6, 7, 7)}))
          .out_of_sync(),
      ElementsAre(1, 2));
}

TEST(DecisionTest, TakesTheStateFromAHandoverOnlyWhileEveryReplicaAwaitsIt) {
  const ClusterView view = ViewOf(DecideAfterPause({AwaitingHandover(), AwaitingHandover()}));
  EXPECT_EQ(view.origin(), ClusterView::ORIGIN_HANDOVER);
  EXPECT_EQ(view.generation(), 5);
  EXPECT_EQ(view.version(), 7);
  EXPECT_EQ(ViewOf(DecideAfterPause({Holding(7, 8, 8), AwaitingHandover()})).origin(),
            ClusterView::ORIGIN_INITIAL);
}

TEST(DecisionTest, MovesNothingTwiceIfTheNewReplicasAreWhole) {
  const ReplicaStatus whole = AwaitingHandover(Holding(7, 7, 7));
  EXPECT_EQ(ViewOf(DecideAfterPause({whole, whole})).origin(), ClusterView::ORIGIN_LIVE);
}

TEST(DecisionTest, SaysWhichPserverItCannotDoWithout) {
  const Decision decision = Decide({Restarted(), Unreachable(), Unreachable(), Restarted()});
  EXPECT_FALSE(decision.view);
  EXPECT_EQ(decision.waiting_for, "pserver 1, since the others cannot go on without it");
}

}  // namespace
}  // namespace gradwire
