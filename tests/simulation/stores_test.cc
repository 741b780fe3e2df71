// The simulator's scenarios on real threads and sockets, within one process, where the sanitizers
// can watch both sides.

#include <deque>
#include <thread>

#include "common/base/testing.h"
#include "pserver/service/service.h"
#include "tests/simulation/scenario.h"
#include "trainer/client/checkpointer.h"
#include "trainer/client/local_store.h"
#include "trainer/client/remote_store.h"

namespace gradwire::simulation {
namespace {

void ExpectRows(const Scenario& scenario, uint32_t trainer, uint64_t step, ParameterStore& store) {
  TableRows read = scenario.RowsRead(trainer, step);
  EXPECT_OK(store.ReadRows(QueriesInto(read), step <= scenario.steps));
  EXPECT_TRUE(SameValues(read, scenario.RowsRead(trainer, step))) << "step " << step;
}

StoreContents ContentsOf(const Scenario& scenario, Tensors& weights, const JobOptions& recovery) {
  return {scenario.plan, Pointers(weights), Views(scenario.starting_rows),
          NewOrigins(recovery, {})};
}

// One job in four has checkpoints.
JobOptions RecoveryOf(const char* test, uint64_t seed) {
  if (seed % 4 != 0) return {};
  return {.checkpoint_dir = absl::StrCat(testing::TempDir(), "/", test, seed),
          .checkpoint_every = 2};
}

void ExpectLastCheckpoint(const Scenario& scenario, const JobOptions& recovery) {
  if (recovery.checkpoint_dir.empty()) return;
  Tensors weights = scenario.StartingValues(1);
  const auto store = NewLocalStore(ContentsOf(scenario, weights, recovery), NewHostUpdater(1));
  ASSERT_OK(store->Start());
  EXPECT_TRUE(weights == scenario.versions.back());
  ExpectRows(scenario, 0, scenario.steps + 1, *store);
}

void Train(const Scenario& scenario, const Checkpointer::Parts& parts, Tensors& weights) {
  ParameterStore& store = parts.store;
  const uint32_t trainer = parts.trainer;
  ASSERT_OK(store.Start());
  Checkpointer checkpointer(parts);
  for (uint64_t step = 1; step <= scenario.steps; ++step) {
    const Tensors gradients = scenario.Gradients(trainer, step, weights);
    ExpectRows(scenario, trainer, step, store);
    const TableRows rows = scenario.RowGradients(trainer, step);
    if (scenario.CommitOf(trainer, step).rows()) store.PushRows(Views(rows));
    if (step % 2 == 0) store.Commit(scenario.CommitOf(trainer, step));
    for (size_t t = 0; t < weights.size(); ++t) {
      if (!scenario.IsAbsent(trainer, step, t)) store.Push(t, gradients[t].data());
    }
    if (step % 2 == 1) store.Commit(scenario.CommitOf(trainer, step));
    // Each block that changes is announced once, with its new values in place.
    Tensors announced = scenario.versions[step - 1];
    int count = 0;
    const auto copy = [&](const v1::Block& block) {
      const auto first = weights[block.tensor()].begin() + block.offset();
      std::copy_n(first, block.size(), announced[block.tensor()].begin() + block.offset());
      ++count;
    };
    const bool listens = step % 3 != 1;
    const auto totals = store.AwaitStep(listens ? ParameterStore::OnBlock(copy) : nullptr);
    ASSERT_OK(totals);
    EXPECT_TRUE(!listens ||
                (announced == weights && count <= scenario.plan.trainer().blocks_size()));
    EXPECT_EQ(totals->loss_sum(), scenario.totals[step].loss_sum());
    EXPECT_TRUE(weights == scenario.versions[step]) << "step " << step;
    if (checkpointer.DueAt(step)) {
      EXPECT_OK(checkpointer.Take(step));
    }
    EXPECT_OK(checkpointer.Publish());
  }
  ExpectRows(scenario, trainer, scenario.steps + 1, store);
  EXPECT_OK(checkpointer.Conclude(scenario.steps));
  EXPECT_OK(store.Finish());
}

TEST(StoresTest, TheLocalStoreEqualsTheSequentialModel) {
  for (uint64_t seed = 0; seed < 200; ++seed) {
    SCOPED_TRACE(seed);
    const Scenario scenario(seed, 1);
    Tensors weights = scenario.StartingValues(0);
    const JobOptions recovery = RecoveryOf("local", seed);
    const StoreContents contents = ContentsOf(scenario, weights, recovery);
    Train(scenario, {*NewLocalStore(contents, NewHostUpdater(1 + seed % 3)), contents, recovery},
          weights);
    ExpectLastCheckpoint(scenario, recovery);
  }
}

TEST(StoresTest, RemoteStoresEqualTheSequentialModel) {
  for (uint64_t seed = 0; seed < 60; ++seed) {
    SCOPED_TRACE(seed);
    const Scenario scenario(seed);
    const std::vector<std::string> names(scenario.plan.pservers_size(), "unnamed:0");
    const JobOptions recovery = RecoveryOf("remote", seed);
    std::deque<pserver::Service> services;
    std::vector<std::string> endpoints;
    std::vector<std::jthread> threads;
    for (uint32_t i = 0; i < names.size(); ++i) {
      pserver::ServerOptions options{names, i, scenario.trainers, i + 1};
      if (!recovery.checkpoint_dir.empty())
        options.checkpoints.emplace(RealDisk(), recovery.checkpoint_dir);
      pserver::Service& service = services.emplace_back(options, 1 + seed % 3, [](auto&) {});
      endpoints.push_back(Must(service.Listen("127.0.0.1:0")));
      threads.emplace_back([&service] { EXPECT_OK(service.Run()); });
    }
    for (uint32_t i = 0; i < scenario.trainers; ++i) {
      threads.emplace_back([&, i] {
        Tensors weights = scenario.StartingValues(i);
        const StoreContents contents = ContentsOf(scenario, weights, recovery);
        SessionOptions options{endpoints, i, scenario.trainers, i + 1};
        options.replicas = seed % 3 == 0 && endpoints.size() > 1 ? 2 : 1;
        Train(scenario,
              {*NewRemoteStore(options, contents), contents, recovery, i, scenario.trainers},
              weights);
      });
    }
    threads.clear();
    ExpectLastCheckpoint(scenario, recovery);
  }
}

}  // namespace
}  // namespace gradwire::simulation
