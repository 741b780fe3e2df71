#include "tools/schedulers/meeting.h"

#include "common/base/testing.h"

namespace gradwire {
namespace {

using ::testing::ElementsAre;

// Returns a task that is bound to the cores from `first` to below `end`.
TaskResources Bound(const std::string& host, int first, int end) {
  TaskResources task{{host, 7000}};
  for (int core = first; core < end; ++core) CPU_SET(core, &task.cores);
  return task;
}

// Returns the threads of each task that is a trainer.
std::vector<int> Threads(const std::vector<TaskResources>& tasks, int pservers = 0,
                         int64_t quota = INT64_MAX) {
  std::vector<int> threads;
  for (size_t rank = 0; rank < tasks.size(); ++rank) {
    const Assignment own = Assign(tasks, rank, pservers, quota);
    if (own.job.trainer_id) threads.push_back(own.threads);
  }
  return threads;
}

// In `kinds`, a task is 'g' if it has a GPU. In the result, it is 'p' or its number as a trainer.
std::string Roles(const std::string& kinds, int pservers) {
  std::vector<TaskResources> tasks;
  for (const char kind : kinds) tasks.push_back({{"a", int(tasks.size())}, kind == 'g'});
  std::string roles;
  for (size_t rank = 0; rank < tasks.size(); ++rank) {
    const std::optional<int> id = Assign(tasks, rank, pservers, 1).job.trainer_id;
    roles += id ? '0' + *id : 'p';
  }
  EXPECT_EQ(Assign(tasks, 0, pservers, 1).master.port, roles.find('0'));
  return roles;
}

TEST(Assign, TrainersDivideTheCoresThatTheyHaveInCommon) {
  const TaskResources left = Bound("a", 0, 12), right = Bound("a", 12, 24);
  EXPECT_THAT(Threads({left, right}), ElementsAre(12, 12));
  // Open MPI binds its tasks to the sockets in turn.
  EXPECT_THAT(Threads({left, right, left, right, left}), ElementsAre(4, 6, 4, 6, 4));
  // Slurm gives all tasks of a node the same part of it. The last task is the pserver.
  EXPECT_THAT(Threads({left, left, left, left}, 1), ElementsAre(4, 4, 4));
  EXPECT_THAT(Threads({left, Bound("b", 0, 12)}), ElementsAre(12, 12));
  EXPECT_THAT(Threads({Bound("a", 3, 4), Bound("a", 3, 4)}), ElementsAre(1, 1));
}

TEST(Assign, TheTrainersOfAHostDivideItsQuota) {
  EXPECT_THAT(Threads({Bound("a", 0, 12), Bound("a", 12, 24), Bound("b", 0, 12)}, 0, 8),
              ElementsAre(4, 4, 8));
}

TEST(Assign, PserversAreSpreadEvenlyAndLeaveTheGpusToTheTrainers) {
  EXPECT_EQ(Roles("cccccc", 2), "01p23p");
  EXPECT_EQ(Roles("gggggg", 2), "01p23p");
  EXPECT_EQ(Roles("ccgggg", 2), "pp0123");
  EXPECT_EQ(Roles("ggcc", 1), "012p");
  EXPECT_EQ(Roles("cgggg", 3), "p0p1p");
}

}  // namespace
}  // namespace gradwire
