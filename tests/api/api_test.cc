// The public APIs against a pserver in the same process, where the sanitizers watch both sides.

#include <array>
#include <filesystem>
#include <map>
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
  explicit Pserver(uint32_t trainers)
      : service_({.endpoints = {"unnamed:0"}, .trainers = trainers, .boot_id = 1}, /*threads=*/2,
                 [](auto&) {}),
        endpoint_(Must(service_.Listen("127.0.0.1:0"))),
        thread_([this] { EXPECT_OK(service_.Run()); }) {}

  const std::string& endpoint() const { return endpoint_; }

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
