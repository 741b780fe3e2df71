// Streams on one host: their rings, and the tensors that one end lends to the other.

#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include <fstream>
#include <random>
#include <thread>

#include "absl/strings/match.h"
#include "common/tensor/shareable_memory.h"
#include "common/transport/memory_pipe.h"
#include "common/transport/testing.h"

namespace gradwire {
namespace {

// Returns this process's mappings of the memory files that have this name.
std::vector<absl::Span<char>> Mappings(const std::string& name = "rings") {
  std::vector<absl::Span<char>> mappings;
  std::ifstream maps("/proc/self/maps");
  for (std::string line; std::getline(maps, line);) {
    char *begin = nullptr, *end = nullptr;
    if (absl::StrContains(line, "memfd:gradwire-" + name) &&
        sscanf(line.c_str(), "%p-%p", &begin, &end) == 2) {
      mappings.emplace_back(begin, end - begin);
    }
  }
  return mappings;
}

TEST_F(TransportTest, SharedMemoryEndsWithItsStreamEvenIfBothEndsCloseAtOnce) {
  Open();
  EXPECT_EQ(Mappings().size(), 2);
  server.Close(far);
  client.Close(near);
  for (int i = 0; i < 3; ++i) {
    for (Transport* side : {&server, &client}) side->Next(absl::Milliseconds(1));
  }
  EXPECT_EQ(Mappings().size(), 0);
}

TEST_F(TransportTest, EitherEndCanRefuseAFasterChannel) {
  for (const Route route : {Route::kTcp, Route::kGrpc}) {
    Transport plain(kTrainMethod, route);
    plain.Send(plain.Connect(address), {"\x10\x01"});
    client.Send(client.Connect(Must(plain.Listen("127.0.0.1:0"))), {"\x10\x01"});
    for (int frames = 0; frames < 2;) {
      for (Transport* side : {&plain, &server, &client}) {
        const std::optional<Event> event = side->Next(absl::Milliseconds(1));
        frames += event && event->kind == Event::kFrame;
      }
    }
    EXPECT_EQ(Mappings().size(), 0);
  }
}

struct LendingTest : TransportTest {
  // The first frame is copied, and has the file mapped.
  LendingTest() {
    Open();
    server.Send(far, {"", Shareable(memory)});
    Await(client);
    ServeUntil([] { return Mappings("tensors").size() == 2; });
  }

  Payload Shareable(std::shared_ptr<const void> owner) const {
    Payload payload;
    payload.Append({{bytes, 1 << 20}, std::move(owner)});
    return payload;
  }

  const Floats memory = Must(AllocateShareable(1 << 18));
  char* const bytes = reinterpret_cast<char*>(memory.get());
};

TEST_F(LendingTest, AChunkWithNoOwnerIsReadWhereItLiesEvenAfterTheStream) {
  server.Send(far, {"", Shareable(nullptr)});
  server.Close(far);
  const Frame frame = Await(client).frame;
  EXPECT_EQ(Await(client).kind, Event::kClosed);
  bytes[0] = 'z';
  EXPECT_EQ(Join(frame.payload)[0], 'z');
}

TEST_F(LendingTest, AChunkWithAnOwnerIsKeptUntilThePeerHasCopiedIt) {
  server.Send(far, {"", Shareable(memory)});
  server.Flush();
  EXPECT_GT(memory.use_count(), 1);
  bytes[0] = 'y';
  const Frame frame = Await(client).frame;
  client.Send(near, {"\x10\x01"});
  Await(server);
  EXPECT_EQ(memory.use_count(), 1);
  bytes[0] = 'z';
  EXPECT_EQ(Join(frame.payload)[0], 'y');
}

TEST_F(LendingTest, APeerThatStallsLosesItsStreamAndNeverGetsMemoryThatWasReused) {
  server.SetQueueLimit(5 << 20);
  for (int i = 0; i < 6; ++i) {
    server.Send(far, {"", Shareable(memory)});
    server.Flush();
  }
  EXPECT_TRUE(absl::IsResourceExhausted(server.Next(absl::Seconds(30)).value().status));
  for (const double end = MonotonicSeconds() + 30; memory.use_count() > 1;) {
    ASSERT_LT(MonotonicSeconds(), end);
    server.Next(absl::Milliseconds(10));
  }
  EXPECT_TRUE(absl::IsResourceExhausted(Await(client).status));
}

TEST_F(LendingTest, APeerThatWakesLateStillHearsTheLastWords) {
  server.Send(far, {"weights", Shareable(memory)});
  server.Send(far, {"farewell"});
  server.Close(far);
  for (const double end = MonotonicSeconds() + 30; memory.use_count() > 1;) {
    ASSERT_LT(MonotonicSeconds(), end);
    server.Next(absl::Milliseconds(10));
  }
  EXPECT_EQ(Await(client).frame.header, "farewell");
  EXPECT_TRUE(absl::IsUnavailable(Await(client).status));
}

TEST_F(LendingTest, ARecallThatWasOnlyScribbledEndsTheStream) {
  reinterpret_cast<MemoryPipe::Layout*>(Mappings().at(0).data())->ledgers[1].recalled = 1;
  server.Send(far, {"weights", Shareable(memory)});
  server.Flush();
  EXPECT_TRUE(absl::IsUnavailable(Await(client).status));
}

TEST_F(LendingTest, AForkedChildDoesNotKeepThePeersTensors) {
  const absl::Span<char> first = Mappings("tensors")[0], second = Mappings("tensors")[1];
  char* const peers = first.data() == bytes ? second.data() : first.data();
  const pid_t child = fork();
  if (child == 0) _exit(msync(peers, 1, MS_ASYNC) == 0);
  int status = -1;
  waitpid(child, &status, 0);
  EXPECT_EQ(status, 0);
}

TEST_F(TransportTest, ScribblingOnTheRingsHarmsOnlyTheirStream) {
  std::mt19937 random(1);
  const auto serve = [&] {
    int ended = 0;
    for (Transport* side : {&server, &client}) {
      const std::optional<Event> event = side->Next(absl::ZeroDuration());
      ended += event && event->kind == Event::kClosed;
    }
    return ended;
  };
  int ended = 0;
  for (int stream = 0; stream < 20; ++stream) {
    Open();
    const absl::Span<char> rings = Mappings().at(0);
    for (int i = 0; i < 50 && Mappings().size() == 2; ++i) {
      rings[random() % 1500] = random();
      client.Send(near, {"\x10\x01", From(BytesOf(i % 3))});
      server.Send(far, {"\x10\x02"});
      ended += serve();
    }
    client.Close(near);
    server.Close(far);
    for (const double end = MonotonicSeconds() + 30; !Mappings().empty(); serve())
      ASSERT_LT(MonotonicSeconds(), end);
  }
  EXPECT_GT(ended, 0);
}

}  // namespace
}  // namespace gradwire
