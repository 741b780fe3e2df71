// Ranks as threads, over real gRPC.

#include <cstring>
#include <latch>
#include <thread>

#include "common/base/testing.h"
#include "common/transport/endpoint.h"
#include "gradwire/collective.h"

namespace gradwire::collective {
namespace {

struct CommunicatorTest : testing::Test {
  Options OptionsOf(int rank, int size) const { return {rank, size, "127.0.0.1", port.port}; }

  void OnEachRank(int size, const std::function<void(Communicator&, int)>& body) {
    std::vector<std::jthread> threads;
    threads.reserve(size);
    for (int rank = 0; rank < size; ++rank) {
      threads.emplace_back(
          [&, rank] { body(*Must(Communicator::Connect(OptionsOf(rank, size))), rank); });
    }
  }

  const PortReservation port = Must(ReservePort({"127.0.0.1", 0}));
};

Array View(std::vector<float>& values) {
  return {DType::kFloat32, {static_cast<int64_t>(values.size())}, values.data()};
}

std::vector<float> Floats(const Work& work) {
  const Array array = Must(work.Wait()).array;
  const auto* data = static_cast<const float*>(array.data);
  return {data, data + array.bytes() / sizeof(float)};
}

TEST_F(CommunicatorTest, CallsOverlapAcrossGroupsAndPairs) {
  for (const int size : {1, 2, 3}) {
    OnEachRank(size, [size](Communicator& communicator, int rank) {
      const Group& world = communicator.world();
      const Group twin = Must(communicator.NewGroup(world.ranks()));
      std::vector<float> large(1'000'003, rank + 1), small = {static_cast<float>(rank)};
      // The ranks begin the two groups' calls in different orders.
      std::optional<Work> last;
      if (rank == 0) last = twin.AllReduce(View(small), ReduceOp::kMax);
      const Work sum = world.AllReduce(View(large), ReduceOp::kSum, {.output = View(large)});
      if (rank != 0) last = twin.AllReduce(View(small), ReduceOp::kMax);
      EXPECT_TRUE(Floats(sum) == std::vector<float>(large.size(), size * (size + 1) / 2.0f));
      EXPECT_THAT(Floats(last.value_or(sum)), testing::ElementsAre(size - 1));
      if (size == 1) return;
      const Work sent = world.Send(View(large), (rank + 1) % size);
      EXPECT_TRUE(Floats(world.Recv((rank + size - 1) % size)) == large);
      EXPECT_OK(sent.Wait());
    });
  }
}

// Its address is no use to the host, so only its `copy` reaches the values.
Array OnDevice(std::vector<float>& values) {
  Array array = View(values);
  array.data = reinterpret_cast<void*>(8);
  array.copy = [&values, device = array.data](void* to, const void* from, size_t bytes) {
    std::memcpy(to == device ? values.data() : to, from == device ? values.data() : from, bytes);
    return absl::OkStatus();
  };
  return array;
}

TEST_F(CommunicatorTest, DeviceArraysAreStagedThroughTheHost) {
  for (const int size : {1, 3}) {
    OnEachRank(size, [size](Communicator& communicator, int rank) {
      const Group& world = communicator.world();
      std::vector<float> values(100'000, rank + 1);
      Array array = OnDevice(values);
      EXPECT_EQ(Must(world.AllReduce(array, ReduceOp::kSum, {.output = array}).Wait()).array.data,
                array.data);
      EXPECT_TRUE(values == std::vector<float>(values.size(), size * (size + 1) / 2.0f));
      values.back() = rank;
      EXPECT_OK(world.Broadcast(array, size - 1, {.output = array}).Wait());
      EXPECT_EQ(values.back(), size - 1);
      if (rank == 0) array.copy = [](void*, const void*, size_t) { return Invalid("no device"); };
      EXPECT_ERROR(world.AllGather(array).Wait(),
                   rank == 0 ? "no device" : "could not copy from its device");
      EXPECT_OK(world.Barrier().Wait());
    });
  }
}

TEST_F(CommunicatorTest, AMismatchFailsEveryoneAndLeavesTheGroupUsable) {
  OnEachRank(3, [](Communicator& communicator, int rank) {
    std::vector<float> values(rank == 1 ? 300'000 : 2);
    EXPECT_ERROR(communicator.world().AllReduce(View(values), ReduceOp::kSum).Wait(),
                 "shape: ranks 0, 2: all_reduce(sum) of float32 [2]; rank 1: all_reduce(sum) of "
                 "float32 [300000]");
    EXPECT_OK(communicator.world().Barrier().Wait());
  });
}

TEST_F(CommunicatorTest, ACancelledCallFailsItsGroupOnly) {
  std::latch cancelled(1);
  OnEachRank(2, [&](Communicator& communicator, int rank) {
    const Group other = Must(communicator.NewGroup({0, 1}));
    if (rank == 1) cancelled.wait();
    std::optional<Work> work;
    if (rank == 0) {
      work = communicator.world().Barrier();
      work->Cancel();
      EXPECT_ERROR(work->Wait(), "rank 0 gave up barrier");
      cancelled.count_down();
    }
    EXPECT_OK(other.Barrier().Wait());
    EXPECT_ERROR(communicator.world().Barrier().Wait(), "rank 0 gave up barrier");
  });
}

TEST_F(CommunicatorTest, AnAbsentRankIsNamed) {
  std::jthread master([&] {
    Options options = OptionsOf(0, 3);
    options.timeout = absl::Seconds(2);
    EXPECT_ERROR(Communicator::Connect(options), "rank 1 did not join (one was refused");
  });
  EXPECT_ERROR(Communicator::Connect(OptionsOf(1, 2)),
               "rank 1 has a world size of 2 but rank 0 has 3");
  EXPECT_ERROR(Communicator::Connect(OptionsOf(2, 3)), "rank 1 did not join");
}

TEST_F(CommunicatorTest, AGroupOutlivesItsCommunicatorHarmlessly) {
  const Group world = Must(Communicator::Connect({}))->world();
  EXPECT_ERROR(world.Barrier().Wait(), "has been closed");
}

}  // namespace
}  // namespace gradwire::collective
