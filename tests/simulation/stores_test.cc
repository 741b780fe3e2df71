// The simulator's scenarios on real threads and sockets, within one process, where the sanitizers
// can watch both sides.

#include <deque>
#include <thread>

#include "common/base/testing.h"
#include "common/optimizer/host_updater.h"
#include "pserver/service/service.h"
#include "tests/simulation/sync_program.h"
#include "trainer/client/system_runtime.h"

namespace gradwire::simulation {
namespace {

// One job in four has checkpoints, and every other one has its rows on disk.
JobOptions OptionsOf(const char* test, uint64_t seed) {
  JobOptions options;
  if (seed % 4 == 0) options.checkpoint_dir = absl::StrCat(testing::TempDir(), "/", test, seed);
  options.checkpoint_every = 2;
  if (seed / 4 % 2 == 0) options.table_dir = TempPath("rows");
  return options;
}

void Train(const Scenario& scenario, uint64_t seed, const JobOptions& options,
           const SessionOptions& cluster) {
  Timeline dice(seed + cluster.trainer);
  const auto expect = [](bool condition, const std::string& what) {
    EXPECT_TRUE(condition) << what;
  };
  SyncProgram program(scenario, cluster.trainer, seed % 5 == 0, {dice, expect});
  Worker::Setup setup = program.Describe(cluster.trainer == 0);
  setup.options = options;
  setup.cluster = cluster;
  for (v1::PserverProgram& partition : *setup.contents.plan.mutable_pservers())
    partition.set_table_memory(options.table_dir.empty() ? 0 : 1);
  setup.updater = NewHostUpdater(1 + seed % 3);
  TimeSplit split(nullptr, false);
  Worker worker(std::move(setup), split, SystemRuntime());
  ASSERT_OK(worker.Start());
  ASSERT_OK(program.Train(worker));
  EXPECT_OK(worker.Finish());
}

void ExpectLastCheckpoint(const Scenario& scenario, const JobOptions& options) {
  if (options.checkpoint_dir.empty()) return;
  EXPECT_EQ(Must(CheckNewestCheckpoint(scenario, {RealDisk(), options.checkpoint_dir})),
            scenario.steps);
}

TEST(StoresTest, TheLocalStoreEqualsTheSequentialModel) {
  for (uint64_t seed = 0; seed < 200; ++seed) {
    SCOPED_TRACE(seed);
    const Scenario scenario(seed, Scenario::kLocal);
    const JobOptions options = OptionsOf("local", seed);
    Train(scenario, seed, options, {});
    ExpectLastCheckpoint(scenario, options);
  }
}

TEST(StoresTest, RemoteStoresEqualTheSequentialModel) {
  for (uint64_t seed = 0; seed < 60; ++seed) {
    SCOPED_TRACE(seed);
    const Scenario scenario(seed);
    const std::vector<std::string> names(scenario.plan.pservers_size(), "unnamed:0");
    JobOptions options = OptionsOf("remote", seed);
    options.replicas = seed % 3 == 0 && names.size() > 1 ? 2 : 1;
    std::deque<pserver::Service> services;
    std::vector<std::string> endpoints;
    std::vector<std::jthread> threads;
    for (uint32_t i = 0; i < names.size(); ++i) {
      pserver::ServerOptions own{names, i, scenario.trainers, i + 1};
      own.table_dir = options.table_dir;
      if (!options.checkpoint_dir.empty())
        own.checkpoints.emplace(RealDisk(), options.checkpoint_dir);
      pserver::Service& service = services.emplace_back(own, 1 + seed % 3, [](auto&) {});
      endpoints.push_back(Must(service.Listen("127.0.0.1:0")));
      threads.emplace_back([&service] { EXPECT_OK(service.Run()); });
    }
    for (uint32_t i = 0; i < scenario.trainers; ++i)
      threads.emplace_back([&, i] {
        Train(scenario, seed, options, {endpoints, i, scenario.trainers});
      });
    threads.clear();
    ExpectLastCheckpoint(scenario, options);
  }
}

}  // namespace
}  // namespace gradwire::simulation
