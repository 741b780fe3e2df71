// Engines joined by simulated streams, whose messages arrive in a random interleaving and are read
// as late as possible. python/tests holds every type and operation to NumPy.

#include "collective/engine.h"

#include <algorithm>
#include <numeric>
#include <random>

#include "common/base/testing.h"

namespace gradwire::collective {
namespace {

using Values = std::vector<int32_t>;

class World {
 public:
  World(int size, uint32_t seed) : random(seed), links_(size * size), ranks_(size) {
    std::iota(ranks_.begin(), ranks_.end(), 0);
    for (const int rank : ranks_)
      engines.emplace_back(rank, std::vector(size, absl::Seconds(10)), now_);
  }

  std::shared_ptr<Operation> Submit(int rank, Announce::Kind kind, Values& values, int root = 0,
                                    uint64_t channel = 0) {
    auto operation = std::make_shared<Operation>();
    operation->channel = channel;
    operation->members = ranks_;
    operation->announce.set_kind(kind);
    operation->announce.set_root(root);
    operation->input = Array{DType::kInt32, {static_cast<int64_t>(values.size())}, values.data()};
    if (kind == Announce::ALL_REDUCE || kind == Announce::BROADCAST)
      operation->output = operation->input;
    if (kind == Announce::ALL_REDUCE && random() % 2) operation->pieces = InPieces(values);
    operation->waiters = 1;
    engines[rank].Submit(operation);
    Flush(rank);
    return operation;
  }

  // Delivers up to `limit` messages. `tamper` may change each.
  void Run(int limit = INT32_MAX, const std::function<void(Frame&)>& tamper = nullptr) {
    for (; limit > 0; --limit) {
      std::vector<int> busy;
      for (size_t i = 0; i < links_.size(); ++i) {
        if (!links_[i].empty()) busy.push_back(i);
      }
      if (busy.empty()) return;
      const int link = busy[random() % busy.size()], from = link / size(), to = link % size();
      Frame frame = Arrive(links_[link].front(), from, to, !tamper && random() % 2);
      links_[link].pop_front();
      ++messages;
      bytes_sent[from] += frame.payload.size();
      if (tamper) tamper(frame);
      if (to != dead_ && from != dead_) engines[to].Received(now_, from, frame);
      frame = {};
      Flush(from);
      Flush(to);
    }
  }

  void Kill(int victim, bool silently) {
    dead_ = victim;
    for (const int rank : ranks_) {
      if (rank != victim && !silently) engines[rank].Closed(victim);
      Flush(rank);
    }
  }

  void Pass(int seconds) {
    for (int i = 0; i < seconds; ++i) {
      now_ += absl::Seconds(1);
      for (const int rank : ranks_) {
        engines[rank].Tick(now_);
        Flush(rank);
      }
      Run();
    }
  }

  int size() const { return ranks_.size(); }

  std::mt19937 random;
  std::deque<Engine> engines;
  std::map<int, size_t> bytes_sent;
  int messages = 0;
  std::vector<std::string> notes;

 private:
  // Copies the frame, with `in_place` to where its receiver wants it.
  Frame Arrive(const Frame& sent, int from, int to, bool in_place) {
    std::optional<Destination> place;
    if (in_place && sent.payload.size() > 0 && to != dead_ && from != dead_)
      place = engines[to].Place(from, sent.header, sent.payload.size());
    if (!place) return {sent.header, sent.payload.Copy()};
    Frame frame{sent.header};
    PayloadReader reader(sent.payload);
    for (const absl::Span<char> piece : place->pieces) {
      reader.CopyTo(piece.data(), piece.size());
      frame.payload.Append({{piece.data(), piece.size()}, place->owner});
    }
    return frame;
  }

  // Cuts the memory at random places, which differ between the ranks.
  Scattered InPieces(Values& values) {
    Scattered pieces;
    for (size_t start = 0, count = 0; start < values.size(); start += count) {
      count = std::min<size_t>(random() % 2 ? 3 : random() % 400'000, values.size() - start);
      pieces.Append(&values[start], count * sizeof(int32_t));
    }
    return pieces;
  }

  void Flush(int rank) {
    engines[rank].Settle();
    const Engine::Effects effects = engines[rank].TakeEffects();
    for (const auto& [to, frame] : effects.sends) links_[rank * size() + to].push_back(frame);
    notes.insert(notes.end(), effects.notes.begin(), effects.notes.end());
  }

  absl::Time now_;
  std::vector<std::deque<Frame>> links_;
  std::vector<int> ranks_;
  int dead_ = -1;
};

absl::StatusOr<Values> Outcome(const std::shared_ptr<Operation>& operation) {
  const absl::StatusOr<Result>* result = operation->result();
  if (result == nullptr) return absl::UnknownError("still under way");
  GW_RETURN_IF_ERROR(result->status());
  const auto* data = static_cast<const int32_t*>((*result)->array.data);
  return data == nullptr ? Values() : Values(data, data + (*result)->array.bytes() / 4);
}

Values Expected(Announce::Kind kind, const std::vector<Values>& inputs, int root, int rank) {
  const auto part = [&](const Values& all) {
    const size_t each = all.size() / inputs.size();
    return Values(all.begin() + rank * each, all.begin() + (rank + 1) * each);
  };
  if (kind == Announce::BROADCAST) return inputs[root];
  if (kind == Announce::SCATTER) return part(inputs[root]);
  if ((kind == Announce::REDUCE || kind == Announce::GATHER) && rank != root) return {};
  Values result(IsReduction(kind) ? inputs[0].size() : 0);
  for (const Values& input : inputs) {
    if (IsReduction(kind)) {
      std::transform(input.begin(), input.end(), result.begin(), result.begin(), std::plus<>());
    } else {
      const Values piece = kind == Announce::ALL_TO_ALL ? part(input) : input;
      result.insert(result.end(), piece.begin(), piece.end());
    }
  }
  return kind == Announce::REDUCE_SCATTER ? part(result) : result;
}

struct RandomCall {
  explicit RandomCall(World& world, uint64_t channel = 0)
      : kind(static_cast<Announce::Kind>(1 + world.random() % 8)),
        root(world.random() % world.size()) {
    // Empty, eager, of one chunk, and now and then of more than a window.
    constexpr int kSizes[] = {0, 3, 5'000, 20'000, 300'001};
    inputs.assign(
        world.size(),
        Values((world.random() % 40 == 0 ? 1'400'000 : kSizes[world.random() % 5]) * world.size()));
    for (Values& values : inputs)
      std::iota(values.begin(), values.end(), world.random() % 1'000'000);
    buffers = inputs;
    for (int rank = 0; rank < world.size(); ++rank) {
      operations.push_back(world.Submit(rank, kind, buffers[rank], root, channel));
      world.Run(world.random() % 5);
    }
  }

  Announce::Kind kind;
  int root;
  std::vector<Values> inputs, buffers;
  std::vector<std::shared_ptr<Operation>> operations;
};

TEST(EngineTest, QueuedCallsOnSeveralChannelsEqualTheSequentialModel) {
  for (uint32_t seed = 0; seed < 60; ++seed) {
    World world(1 + seed % 7, seed);
    std::deque<RandomCall> calls;
    for (int i = 0; i < 4; ++i) calls.emplace_back(world, world.random() % 2);
    world.Run();
    for (const RandomCall& call : calls) {
      for (int rank = 0; rank < world.size(); ++rank) {
        ASSERT_TRUE(Must(Outcome(call.operations[rank])) ==
                    Expected(call.kind, call.inputs, call.root, rank))
            << "seed " << seed << ", " << Announce::Kind_Name(call.kind) << " on rank " << rank;
      }
    }
    // A group with a hub keeps its channel.
    for (const Engine& engine : world.engines)
      EXPECT_LE(engine.channels(), HasHub(world.size()) ? 2 : 0) << seed;
  }
}

TEST(EngineTest, LargeCallsSendNoMoreThanTheyMust) {
  constexpr size_t kBytes = 12 << 20;
  for (const auto& [kind, most] : {std::pair{Announce::ALL_REDUCE, kBytes * 2 * 3 / 4},
                                   {Announce::BROADCAST, kBytes},
                                   {Announce::REDUCE, kBytes}}) {
    World world(4, 1);
    std::vector<Values> values(4, Values(kBytes / 4, 1));
    std::shared_ptr<Operation> first;
    for (int rank = 3; rank >= 0; --rank) first = world.Submit(rank, kind, values[rank]);
    world.Run();
    EXPECT_TRUE(Must(Outcome(first)) == Values(kBytes / 4, kind == Announce::BROADCAST ? 1 : 4));
    EXPECT_THAT(world.bytes_sent, testing::Each(testing::Pair(testing::_, testing::Le(most))));
  }
}

TEST(EngineTest, TheMessagesOfACallGrowWithTheGroupAndNotWithItsSquare) {
  for (const size_t count : {100, 100'000}) {
    std::map<int, int> messages_per_rank;
    for (const int size : {10, 40}) {
      World world(size, 1);
      std::vector<Values> values(size, Values(count, 1));
      for (int rank = 0; rank < size; ++rank)
        world.Submit(rank, Announce::ALL_REDUCE, values[rank]);
      world.Run();
      EXPECT_THAT(values, testing::Each(Values(count, size)));
      messages_per_rank[size] = world.messages / (size - 1);
    }
    EXPECT_EQ(messages_per_rank[40], messages_per_rank[10]);
  }
}

TEST(EngineTest, WithAHubAMismatchIsTheSameErrorEverywhereAndTheGroupGoesOn) {
  World world(6, 1);
  std::vector<Values> values(6, Values{1});
  Values longer(100'000);
  std::vector<std::shared_ptr<Operation>> wrong;
  for (int rank = 0; rank < 6; ++rank) {
    wrong.push_back(world.Submit(rank, Announce::ALL_REDUCE, rank == 4 ? longer : values[rank]));
    world.Submit(rank, Announce::ALL_REDUCE, values[rank]);
  }
  world.Run();
  for (const auto& operation : wrong) {
    EXPECT_EQ(Outcome(operation).status(),
              Invalid("the ranks disagree on the shape: ranks 0, 1, 2, 3, 5: all_reduce(sum) of "
                      "int32 [1]; rank 4: all_reduce(sum) of int32 [100000]"));
  }
  EXPECT_THAT(values, testing::Each(Values{6}));
}

TEST(EngineTest, WithAHubEachRankLearnsWhomItWaitsForAndADeadlockEnds) {
  World world(6, 1);
  Values values = {1};
  std::vector<std::shared_ptr<Operation>> operations(5);
  for (int rank = 0; rank < 5; ++rank)
    operations[rank] = world.Submit(rank, Announce::ALL_GATHER, values);
  world.Pass(10);
  EXPECT_THAT(world.notes,
              testing::Contains("rank 3 is waiting for rank 5 in all_gather of int32 [1]"));
  operations.push_back(world.Submit(5, Announce::ALL_GATHER, values, 0, 7));
  world.Pass(14);
  for (const auto& operation : operations)
    EXPECT_ERROR(Outcome(operation), "rank 0: all_gather of int32 [1], without rank 5; rank 5:");
}

TEST(EngineTest, WithAHubARankMayLeaveBeforeTheOthersHaveTheirResult) {
  for (uint32_t seed = 0; seed < 50; ++seed) {
    World world(6, seed);
    std::vector<Values> values(6, Values{1});
    std::vector<std::shared_ptr<Operation>> operations(6);
    for (int rank = 0; rank < 6; ++rank)
      operations[rank] = world.Submit(rank, Announce::ALL_REDUCE, values[rank]);
    while (operations[3]->result() == nullptr) world.Run(1);
    world.Kill(3, false);
    world.Run();
    for (const auto& operation : operations) EXPECT_EQ(Must(Outcome(operation)), Values{6});
  }
}

TEST(EngineTest, ADeathIsReportedAtOnceThoughTheHubIsBusy) {
  World world(5, 1);
  Values values = {1};
  const auto waiting = world.Submit(2, Announce::ALL_GATHER, values);
  world.Kill(3, false);
  world.Run();
  EXPECT_ERROR(Outcome(waiting), "rank 3 has died");
  EXPECT_ERROR(Outcome(world.Submit(0, Announce::ALL_GATHER, values)), "rank 3 has died");
}

TEST(EngineTest, ADeathAtAnyMomentLeavesNobodyWaitingOrWrong) {
  for (uint32_t seed = 0; seed < 150; ++seed) {
    SCOPED_TRACE(seed);
    World world(2 + seed % 5, seed);
    const RandomCall call(world);
    world.Run(world.random() % 20);
    const int victim = world.random() % world.size();
    world.Kill(victim, seed % 2);
    world.Pass(seed % 2 ? 13 : 1);
    for (int rank = 0; rank < world.size(); ++rank) {
      const absl::StatusOr<Values> outcome = Outcome(call.operations[rank]);
      if (rank == victim) continue;
      if (outcome.ok()) {
        ASSERT_TRUE(*outcome == Expected(call.kind, call.inputs, call.root, rank));
      } else {
        EXPECT_ERROR(outcome,
                     absl::StrCat("rank ", victim, seed % 2 ? " has been silent" : " has died"));
      }
    }
  }
}

TEST(EngineTest, ABusyRankIsWaitedForButADeadlockIsNot) {
  World world(2, 1);
  Values a = {1}, b = {2};
  const auto waiting = world.Submit(0, Announce::ALL_REDUCE, a);
  world.Pass(100);
  EXPECT_ERROR(Outcome(waiting), "still under way");
  const auto elsewhere = world.Submit(1, Announce::ALL_GATHER, b, 0, 7);
  world.Pass(14);
  for (const auto& operation : {waiting, elsewhere}) {
    EXPECT_ERROR(Outcome(operation),
                 "rank 0: all_reduce(sum) of int32 [1], without rank 1; rank 1: all_gather of "
                 "int32 [1], without rank 0");
  }
}

TEST(EngineTest, ADeadlockTellsARankThatCameLaterFromOneThatIsBusy) {
  World world(4, 1);
  Values values = {1};
  const auto first = world.Submit(0, Announce::ALL_GATHER, values, 0, 7);
  world.Submit(1, Announce::ALL_GATHER, values);
  world.Pass(5);
  world.Submit(2, Announce::ALL_GATHER, values);
  world.Pass(9);
  EXPECT_ERROR(Outcome(first), "; rank 2: all_gather of int32 [1]; rank 3: busy");
}

TEST(EngineTest, ARankSaysWhomItWaitsForOnceAndThenSeldom) {
  World world(3, 1);
  Values values = {1};
  const auto call_with_rank_2_late_by = [&](int seconds) {
    for (const int rank : {0, 1}) world.Submit(rank, Announce::ALL_GATHER, values)->waiters = !rank;
    world.Pass(seconds);
    world.Submit(2, Announce::ALL_GATHER, values);
    world.Run();
  };
  call_with_rank_2_late_by(2);
  EXPECT_THAT(world.notes, testing::IsEmpty());
  for (int i = 0; i < 5; ++i) call_with_rank_2_late_by(10);
  EXPECT_THAT(world.notes,
              testing::ElementsAre("rank 0 is waiting for rank 2 in all_gather of int32 [1]"));
  call_with_rank_2_late_by(100);
  EXPECT_EQ(world.notes.size(), 3);
}

// The ranks forget the channel at different moments, and so come to number its calls differently.
TEST(EngineTest, ACancelledCallBreaksItsChannelForAllAndSparesEarlierCalls) {
  for (uint32_t seed = 0; seed < 100; ++seed) {
    SCOPED_TRACE(seed);
    World world(seed % 2 ? 3 : 5, seed);
    Values values = {1};
    std::vector<std::shared_ptr<Operation>> earlier;
    for (int call = 0; call < 12; ++call) {
      const uint64_t channel = world.random() % 3;
      for (int rank = 0; rank < world.size(); ++rank) {
        earlier.push_back(world.Submit(rank, Announce::ALL_GATHER, values, 0, channel));
        world.Run(world.random() % 6);
      }
    }
    const auto cancelled = world.Submit(0, Announce::ALL_GATHER, values);
    cancelled->cancelled = true;
    world.Pass(2);
    for (const auto& operation : earlier)
      EXPECT_EQ(Must(Outcome(operation)), Values(world.size(), 1));
    for (int rank = 0; rank < world.size(); ++rank)
      EXPECT_ERROR(Outcome(world.Submit(rank, Announce::ALL_GATHER, values)), "rank 0 gave up");
  }
}

TEST(EngineTest, DamagedMessagesNeverCrashIt) {
  int failures = 0;
  for (uint32_t seed = 0; seed < 200; ++seed) {
    World world(seed % 3 == 2 ? 5 : 2 + seed % 3, seed);
    const RandomCall call(world);
    world.Run(INT32_MAX, [&](Frame& frame) {
      if (world.random() % 4 == 0)
        frame.header[world.random() % frame.header.size()] = world.random();
      if (world.random() % 16 == 0) frame.payload.AppendCopy("x");
    });
    failures += !Outcome(call.operations[0]).ok();
  }
  EXPECT_GT(failures, 50);
}

}  // namespace
}  // namespace gradwire::collective
