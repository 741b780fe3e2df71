// The public APIs against a pserver in the same process, where the sanitizers watch both sides.

#include <array>
#include <cstdlib>
#include <filesystem>
#include <map>
#include <numeric>
#include <thread>

#include "common/base/testing.h"
#include "common/tensor/safetensors.h"
#include "gradwire/client.h"
#include "gradwire/gradwire.h"
#include "pserver/service/service.h"

namespace gradwire {
namespace {

using ::testing::ElementsAre;
using ::testing::Pair;

// Serves one job on a thread of its own. The destructor waits for the job's end.
class Pserver {
 public:
  explicit Pserver(uint32_t trainers, std::optional<CheckpointFolder> checkpoints = {})
      : service_({.endpoints = {"unnamed:0"},
                  .trainers = trainers,
                  .boot_id = 1,
                  .checkpoints = std::move(checkpoints)},
                 /*threads=*/2, [](auto&) {}),
        endpoint_(Must(service_.Listen("127.0.0.1:0"))),
        thread_([this] { EXPECT_OK(service_.Run()); }) {}

  const std::string& endpoint() const { return endpoint_; }
  void Stop() { service_.RequestStop("SIGTERM"); }

 private:
  pserver::Service service_;
  const std::string endpoint_;
  const std::jthread thread_;
};

// One tensor and a table of width 1, under SGD with a rate of 1.
ClientModel ModelOf(absl::Span<float> weights) {
  ClientModel model{.tensors = {{"weights", weights}}};
  v1::Table& table = model.tables.emplace_back().table;
  table.set_name("table");
  table.set_width(1);
  model.hyperparameters.add_groups()->mutable_sgd()->set_lr(1);
  return model;
}

// Trainer 0 makes 3 steps and trainer 1 makes 5. Each step adds 1 to that trainer's own weight, and
// to row 7, which they share.
void CountSteps(const ClientOptions& options) {
  std::array<float, 2> weights = {}, gradient = {};
  gradient[options.trainer] = -1;
  const auto client = Must(Client::Connect(options, ModelOf(absl::MakeSpan(weights))));
  for (int step = 0; step < 3 + 2 * options.trainer; ++step) {
    float row = 0;
    ASSERT_OK(client->PullRows(0, {7}, {&row, 1}));
    EXPECT_GE(row, step);
    ASSERT_OK(client->Push(0, gradient));
    ASSERT_OK(client->PushRows(0, {7}, {-1}));
    ASSERT_OK(client->Wait());
  }
  ASSERT_OK(client->CatchUp());
  ASSERT_OK(client->Finish());
  // In a relaxed mode, only trainer 0 waits for the others' last steps.
  if (options.mode == ClientOptions::kSync || options.trainer == 0) {
    EXPECT_THAT(weights, ElementsAre(3, 5));
  }
}

TEST(ApiTest, ClientsOfUnevenLengthCountEachStepOnce) {
  for (const auto mode : {ClientOptions::kSync, ClientOptions::kAsync, ClientOptions::kSsp}) {
    SCOPED_TRACE(mode);
    const Pserver pserver(2);
    ClientOptions first{.endpoints = {pserver.endpoint()}, .trainers = 2, .mode = mode};
    ClientOptions second = first;
    second.trainer = 1;
    const std::jthread other(CountSteps, second);
    CountSteps(first);
  }
}

TEST(ApiTest, AClientThatIsCatchingUpStopsWithTheOthers) {
  const std::string folder = testing::TempDir() + "/stopped";
  Pserver pserver(2, CheckpointFolder(RealDisk(), folder));
  const auto train = [&](int trainer) {
    std::array<float, 2> weights = {}, gradient = {-1, 0};
    ClientOptions options{.endpoints = {pserver.endpoint()}, .trainer = trainer, .trainers = 2};
    options.checkpoint_dir = folder;
    const auto client = Must(Client::Connect(options, ModelOf(absl::MakeSpan(weights))));
    absl::Status status = trainer == 1 ? client->CatchUp() : absl::OkStatus();
    while (status.ok() && trainer == 0) {
      ASSERT_OK(client->Push(0, gradient));
      status = client->Wait();
      if (client->steps() == 1) pserver.Stop();
    }
    EXPECT_ERROR(status, "stopped on request");
    EXPECT_EQ(weights[0], client->steps());
  };
  const std::jthread other(train, 1);
  train(0);
}

TEST(ApiTest, AsyncClientsStopAtOneStepAndResumeFromIt) {
  const std::string folder = testing::TempDir() + "/async";
  // Each step adds 1 to the trainer's own weight.
  for (const bool resumes : {false, true}) {
    SCOPED_TRACE(resumes);
    Pserver pserver(2, CheckpointFolder(RealDisk(), folder));
    const auto train = [&](int trainer) {
      std::array<float, 2> weights = {}, gradient = {};
      gradient[trainer] = -1;
      const auto client = Must(Client::Connect({.endpoints = {pserver.endpoint()},
                                                .trainer = trainer,
                                                .trainers = 2,
                                                .mode = ClientOptions::kAsync,
                                                .checkpoint_dir = folder},
                                               ModelOf(absl::MakeSpan(weights))));
      const uint64_t first = client->steps();
      EXPECT_EQ(first > 0, resumes);
      absl::Status status;
      while (status.ok()) {
        EXPECT_EQ(weights[trainer], client->steps());
        ASSERT_OK(client->Push(0, gradient));
        status = client->Wait();
        if (trainer == 1 && client->steps() == first + 5) pserver.Stop();
      }
      EXPECT_ERROR(status, "stopped on request");
      EXPECT_THAT(weights, testing::Each(client->steps()));
    };
    const std::jthread other(train, 1);
    train(0);
  }
}

TEST(ApiTest, AClientWithNoPserverKeepsItsOwnRows) {
  float weight = 0;
  const ClientOptions options = Must(ClientOptions::FromEnvironment());
  const auto client = Must(Client::Connect(options, ModelOf({&weight, 1})));
  ASSERT_OK(client->PushRows(0, {7, 9, 7}, {-1, -2, -4}));
  ASSERT_OK(client->Wait());
  std::map<uint64_t, float> rows;
  ASSERT_OK(client->ForEachRow(0, [&](auto ids, auto values) {
    for (size_t i = 0; i < ids.size(); ++i) rows[ids[i]] = values[i];
  }));
  EXPECT_THAT(rows, ElementsAre(Pair(7, 5), Pair(9, 2)));
  EXPECT_OK(client->Finish());
}

// Makes one step that gives the table more than 100 KB of rows.
absl::Status GrowTable(const ClientOptions& options) {
  float weight = 0;
  GW_ASSIGN_OR_RETURN(const auto client, Client::Connect(options, ModelOf({&weight, 1})));
  std::vector<uint64_t> ids(30'000);
  std::iota(ids.begin(), ids.end(), 0);
  GW_RETURN_IF_ERROR(client->PushRows(0, ids, std::vector<float>(ids.size(), 1)));
  GW_RETURN_IF_ERROR(client->Wait());
  return client->Finish();
}

TEST(ApiTest, AClientTakesAnyOptionOfScriptsByName) {
  EXPECT_OK(GrowTable({}));
  EXPECT_ERROR(GrowTable({.others = {{"table_memory", "64KB"}}}), "--table_memory");
  EXPECT_ERROR(GrowTable({.others = {{"lr", "1"}}}), "no option 'lr'");
  EXPECT_ERROR(GrowTable({.transport = "pigeon"}), "transport=pigeon");
  EXPECT_OK(GrowTable({.transport = "pigeon", .others = {{"transport", "tcp"}}}));
}

TEST(ApiTest, VariablesFillAClientsFieldsAndItsOthers) {
  const std::map<std::string, std::string> variables = {
      {"GRADWIRE_MODE", "ssp"}, {"GRADWIRE_REPLICAS", "2"}, {"GRADWIRE_TABLE_MEMORY", "1GB"}};
  for (const auto& [name, value] : variables) setenv(name.c_str(), value.c_str(), 1);
  const absl::StatusOr<ClientOptions> options = ClientOptions::FromEnvironment();
  for (const auto& [name, value] : variables) unsetenv(name.c_str());
  ASSERT_OK(options);
  EXPECT_EQ(options->mode, ClientOptions::kSsp);
  EXPECT_EQ(options->replicas, 2);
  EXPECT_THAT(options->others, ElementsAre(Pair("table_memory", "1GB")));
}

// Runs TrainerMain on a small model, and returns the weights that it saves.
std::vector<float> TrainedWeights(std::vector<std::string> flags) {
  ProgramBuilder model("line");
  Job job{.program = model.Build(model.Linear("fc", model.Input("x", {4}), 2))};
  job.options = {.steps = 20, .save = TempPath("line.safetensors")};
  std::filesystem::remove(job.options.save);
  flags.insert(flags.begin(), {"trainer", "--data=synthetic", "--threads=1"});
  std::vector<char*> arguments;
  arguments.reserve(flags.size());
  for (std::string& flag : flags) arguments.push_back(flag.data());
  EXPECT_EQ(TrainerMain(arguments.size(), arguments.data(), job), 0);
  return Must(ReadSafetensors(job.options.save)).tensors.at("fc.weight").values;
}

TEST(ApiTest, TrainerMainLearnsTheSameAloneAndWithAPserver) {
  const std::vector<float> alone = TrainedWeights({});
  EXPECT_NE(TrainedWeights({"--steps=0"}), alone);
  const Pserver pserver(1);
  EXPECT_EQ(TrainedWeights({"--endpoints=" + pserver.endpoint()}), alone);
}

}  // namespace
}  // namespace gradwire
