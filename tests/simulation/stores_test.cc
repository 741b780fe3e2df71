// The simulator's scenarios on real threads and sockets, within one process, where the sanitizers
// can watch both sides.

#include <deque>
#include <thread>

#include "common/base/testing.h"
#include "pserver/service/service.h"
#include "tests/simulation/scenario.h"
#include "trainer/client/local_store.h"
#include "trainer/client/remote_store.h"

namespace gradwire::simulation {
namespace {

void ExpectRows(const Scenario& scenario, uint32_t trainer, uint64_t step, ParameterStore& store) {
  TableRows read = scenario.RowsRead(trainer, step);
  EXPECT_OK(store.ReadRows(QueriesInto(read), step <= scenario.steps));
  EXPECT_TRUE(SameValues(read, scenario.RowsRead(trainer, step))) << "step " << step;
}

StoreContents ContentsOf(const Scenario& scenario, Tensors& weights) {
  return {scenario.plan, Pointers(weights), Views(scenario.starting_rows)};
}

void Train(const Scenario& scenario, uint32_t trainer, ParameterStore& store, Tensors& weights) {
  ASSERT_OK(store.Start());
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
  }
  ExpectRows(scenario, trainer, scenario.steps + 1, store);
  EXPECT_OK(store.Finish());
}

TEST(StoresTest, TheLocalStoreEqualsTheSequentialModel) {
  for (uint64_t seed = 0; seed < 200; ++seed) {
    SCOPED_TRACE(seed);
    const Scenario scenario(seed, 1);
    Tensors weights = scenario.StartingValues(0);
    Train(scenario, 0, *NewLocalStore(ContentsOf(scenario, weights), 1 + seed % 3), weights);
  }
}

TEST(StoresTest, RemoteStoresEqualTheSequentialModel) {
  for (uint64_t seed = 0; seed < 60; ++seed) {
    SCOPED_TRACE(seed);
    const Scenario scenario(seed);
    const std::vector<std::string> names(scenario.plan.pservers_size(), "unnamed:0");
    std::deque<pserver::Service> services;
    std::vector<std::string> endpoints;
    std::vector<std::jthread> threads;
    for (uint32_t i = 0; i < names.size(); ++i) {
      pserver::Service& service = services.emplace_back(
          pserver::ServerOptions{names, i, scenario.trainers, i + 1}, 1 + seed % 3, [](auto&) {});
      endpoints.push_back(Must(service.Listen("127.0.0.1:0")));
      threads.emplace_back([&service] { EXPECT_OK(service.Run()); });
    }
    for (uint32_t i = 0; i < scenario.trainers; ++i) {
      threads.emplace_back([&, i] {
        Tensors weights = scenario.StartingValues(i);
        const auto store =
            NewRemoteStore({endpoints, i, scenario.trainers, i + 1}, ContentsOf(scenario, weights));
        Train(scenario, i, *store, weights);
      });
    }
  }
}

}  // namespace
}  // namespace gradwire::simulation
