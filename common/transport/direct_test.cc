// The parts under and beside the direct channels. transport_test.cc has them at work together.

#include <poll.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cfenv>
#include <cmath>
#include <random>
#include <semaphore>
#include <thread>

#include "absl/strings/match.h"
#include "common/base/clock.h"
#include "common/base/testing.h"
#include "common/transport/memory_offer.h"
#include "common/transport/pacer.h"
#include "common/transport/send_window.h"
#include "common/transport/shared_buffers.h"
#include "common/transport/shared_loop.h"
#include "common/transport/socket_pipe.h"

namespace gradwire {
namespace {

TEST(RingTest, IsAQueueOfBytes) {
  std::mt19937 random(1);
  std::string source(2 * Ring::kBytes, 0);
  for (char& byte : source) byte = random();
  const auto ring = std::make_unique<Ring>();
  RingWriter writer(*ring);
  RingReader reader(*ring);
  std::string queue;
  for (int i = 0; i < 3000; ++i) {
    const size_t size = random() % (random() % 4 ? 5000 : Ring::kBytes);
    if (random() % 2) {
      const absl::string_view bytes = absl::string_view(source).substr(random() % 1000, size);
      ASSERT_EQ(Must(writer.Write(bytes)), std::min(size, Ring::kBytes - queue.size()));
      absl::StrAppend(&queue, bytes.substr(0, Ring::kBytes - queue.size()));
      writer.Publish();
    } else {
      const absl::string_view run = Must(reader.Read(size));
      ASSERT_TRUE(absl::StartsWith(queue, run) && (!run.empty() || queue.empty() || size == 0));
      queue.erase(0, run.size());
      reader.Publish();
    }
    ASSERT_EQ(reader.has_bytes(), !queue.empty());
    ASSERT_EQ(writer.has_room(), queue.size() < Ring::kBytes);
  }
}

TEST(RingTest, LittleTrafficTouchesLittleMemory) {
  const auto ring = std::make_unique<Ring>();
  RingWriter writer(*ring);
  RingReader reader(*ring);
  for (int i = 0; i < 2000; ++i) {
    Must(writer.Write(std::string(1000, 'x')));
    writer.Publish();
    ASSERT_EQ(Must(reader.Read(1000)).size(), 1000);
    reader.Publish();
  }
  EXPECT_LE(std::ranges::count(ring->bytes, 'x'), 64 << 10);
}

TEST(RingTest, OnlyASleeperIsWokenAndOnlyOnce) {
  const auto ring = std::make_unique<Ring>();
  RingWriter writer(*ring);
  EXPECT_FALSE(writer.Publish());
  RingReader(*ring).PrepareToSleep();
  EXPECT_TRUE(writer.Publish());
  EXPECT_FALSE(writer.Publish());
}

TEST(LoansTest, LendsOnlyWhatThePeerHasMappedAndKeepsItUntilItIsReturned) {
  Loans::Ledger ledgers[2] = {};
  Loans borrower(ledgers[1], ledgers[0], nullptr);
  const Descriptor* passed = nullptr;
  std::optional<Loans> lender(std::in_place, ledgers[0], ledgers[1],
                              [&](const Descriptor& file) { return passed = &file, true; });
  const Floats memory = Must(AllocateShareable(1000));
  char* const bytes = reinterpret_cast<char*>(memory.get());
  Payload shareable, other;
  shareable.Append({{bytes + 3000, 1000}, memory});
  other.AppendCopy("private");

  EXPECT_TRUE(lender->Lend(other).empty());
  EXPECT_TRUE(lender->Lend(shareable).empty());
  EXPECT_EQ(MemoryFile::Map(*passed, MemoryFile::Peers::kMayWrite), nullptr);
  borrower.MapFile(*passed);
  const std::vector<Loan> loans = lender->Lend(shareable);
  const Payload borrowed = Must(borrower.Borrow(loans));
  bytes[3999] = 'z';
  EXPECT_EQ(borrowed.chunks()[0].bytes, std::string(999, 0) + "z");
  lender->Collect();
  EXPECT_EQ(lender->lent_bytes(), 1000);
  EXPECT_TRUE(borrower.Return());
  lender->Collect();
  EXPECT_EQ(lender->lent_bytes(), 0);

  for (const Loan wrong : {Loan{1, 1, 0}, Loan{0, 4033, 0}, Loan{0, 2, UINT64_MAX}})
    EXPECT_ERROR(borrower.Borrow({wrong}), "memory that was not shared");
  ASSERT_EQ(lender->Lend(shareable).size(), 1);
  lender.reset();
  EXPECT_FALSE(borrower.Return());
}

struct SharedBuffersTest : testing::Test {
  static Payload Letters(size_t count, char letter) {
    Payload payload;
    payload.AppendCopy(std::string(count / 2, letter));
    payload.AppendCopy(std::string(count - count / 2, letter));
    return payload;
  }

  const std::shared_ptr<SharedBuffers::Memory> memory = std::make_shared<SharedBuffers::Memory>();
  SharedBuffers near{memory}, far{memory};
};

TEST_F(SharedBuffersTest, APayloadStaysAsItWasSentUntilItIsDropped) {
  std::mt19937 random(1);
  std::vector<std::pair<Payload, std::string>> held;
  for (int i = 0; i < 2000; ++i) {
    if (random() % 5 < 2 && !held.empty()) {
      const auto dropped = held.begin() + random() % held.size();
      ASSERT_EQ(dropped->first.chunks()[0].bytes, dropped->second);
      held.erase(dropped);
      continue;
    }
    const std::string sent(1 + random() % 3000, 'a' + i % 26);
    const bool outward = random() % 2;
    const std::optional<uint16_t> buffer =
        (outward ? near : far).Fill(Letters(sent.size(), sent[0]));
    ASSERT_EQ(buffer.has_value(), held.size() < SharedBuffers::kCount);
    if (buffer) held.emplace_back(Must((outward ? far : near).Receive(*buffer, sent.size())), sent);
  }
}

TEST_F(SharedBuffersTest, AnAnswerGoesInTheBufferThatWasReadLast) {
  const uint16_t sent = near.Fill(Letters(10, 'a')).value();
  const uint16_t received = far.Fill(Letters(10, 'b')).value();
  Must(far.Receive(sent, 10));
  Must(near.Receive(received, 10));
  EXPECT_EQ(near.Fill(Letters(10, 'c')), received);
}

TEST_F(SharedBuffersTest, NothingLiesBeyondTheBuffers) {
  EXPECT_EQ(near.Fill(Letters(SharedBuffers::kBytes + 1, 'a')), std::nullopt);
  EXPECT_EQ(near.Fill(Letters(SharedBuffers::kBytes, 'a')), 0);
  EXPECT_ERROR(far.Receive(0, SharedBuffers::kBytes + 1), "memory that was not shared");
  EXPECT_ERROR(far.Receive(SharedBuffers::kCount, 1), "memory that was not shared");
}

TEST(MemoryOfferTest, NeedsTheSecret) {
  const MemoryOffer offer = MemoryOffer::Make().value();
  const std::string name = offer.text().substr(0, 32);
  EXPECT_EQ(GrantMemory(name), nullptr);
  EXPECT_EQ(GrantMemory(std::string(64, '0')), nullptr);
  const auto stranger = GrantMemory(name + std::string(32, '0'));
  EXPECT_EQ(offer.Collect(), nullptr);
  const auto server = GrantMemory(offer.text());
  EXPECT_NE(offer.Collect(), nullptr);
}

TEST(PipeTest, AForkedChildDoesNotKeepItOpen) {
  int sockets[2], hold[2];
  ASSERT_EQ(socketpair(AF_UNIX, SOCK_STREAM, 0, sockets), 0);
  ASSERT_EQ(pipe(hold), 0);
  const Descriptor far(sockets[1]), holding(hold[0]);
  auto near = std::make_unique<SocketPipe>(Descriptor(sockets[0]));
  const pid_t child = fork();
  if (char byte = 0; child == 0) _exit(close(hold[1]) + read(hold[0], &byte, 1));
  near.reset();
  pollfd hung_up{far.get(), POLLIN};
  EXPECT_EQ(poll(&hung_up, 1, 30'000), 1);
  close(hold[1]);
  waitpid(child, nullptr, 0);
}

TEST(SendWindowTest, LimitsOnlyASlowConnectionWithSmallSegments) {
  EXPECT_EQ(WindowFor({3e6, 1e-4, 1500}), 64 << 10);
  EXPECT_NEAR(WindowFor({3e6, 0.025, 1500}).value(), 165'000, 1);
  EXPECT_EQ(WindowFor({1e9, 1e-4, 1500}), std::nullopt);
  EXPECT_EQ(WindowFor({1e6, 1e-5, 65'535}), std::nullopt);
}

struct PacerTest : testing::Test {
  PacerTest() { pacer.SetLongestPause(1); }

  // Returns the paused streams after the stream has brought this many MiB.
  std::set<StreamId> Bring(StreamId stream, int mebibytes, bool followed = true) {
    pacer.Received(stream, {.header = std::string(mebibytes << 20, 0), .followed = followed});
    return At(0);
  }

  std::set<StreamId> At(double now) {
    for (const auto& [stream, pause] : pacer.Review(now))
      pause ? void(paused.insert(stream)) : void(paused.erase(stream));
    return paused;
  }

  using Set = std::set<StreamId>;
  Pacer pacer;
  Set paused;
};

TEST_F(PacerTest, AStreamWaitsOnlyForOneThatHasPromisedMore) {
  EXPECT_EQ(Bring(1, 3), Set());
  EXPECT_EQ(Bring(2, 0, false), Set());
  EXPECT_EQ(Bring(2, 1), Set{1});
  EXPECT_EQ(Bring(2, 2), Set());
  EXPECT_EQ(Bring(2, 1), Set{2});
  EXPECT_EQ(Bring(1, 0, false), Set());
  // The next burst begins level.
  Bring(2, 5, false);
  Bring(1, 0);
  EXPECT_EQ(Bring(2, 0), Set());
}

TEST_F(PacerTest, AStalledOrClosedStreamHoldsNoOtherUpForLong) {
  Bring(1, 0);
  EXPECT_EQ(Bring(2, 1), Set{2});
  EXPECT_EQ(At(0.9), Set{2});
  EXPECT_EQ(At(1.1), Set());
  EXPECT_EQ(Bring(2, 1), Set{2});
  pacer.Forget(1);
  EXPECT_EQ(At(0), Set());
}

// A loop that serves numbered requests in order.
struct SharedLoopTest : testing::Test {
  SharedLoopTest() { EXPECT_OK(loop.Start()); }
  ~SharedLoopTest() override {
    stopping = true;
    loop.Notify();
  }

  bool Turn(double seconds) {
    EXPECT_EQ(++turning, 1);
    EXPECT_EQ(fegetround(), FE_TONEAREST);
    if (served == asked && !stopping)
      std::ignore = woken.try_acquire_for(std::chrono::duration<double>(std::min(seconds, 3600.0)));
    ++turns[std::this_thread::get_id()];
    served = asked.load();
    --turning;
    return !stopping;
  }

  void Call() {
    const int number = ++asked;
    loop.Notify();
    loop.Await([&] { return served >= number; }, INFINITY);
    EXPECT_GE(served, number);
  }

  std::atomic<int> asked = 0, served = 0, turning = 0;
  std::atomic<bool> stopping = false, finished = false;
  std::counting_semaphore<> woken{0};
  std::map<std::thread::id, int> turns;
  SharedLoop loop{{[this](double seconds) { return Turn(seconds); }, [this] { woken.release(); },
                   [this] { finished = true; }}};
};

TEST_F(SharedLoopTest, ACallerThatComesAgainAtOnceTakesTheTurnsInTheDefaultFloatMode) {
  fesetround(FE_UPWARD);
  for (int i = 0; i < 2000; ++i) Call();
  EXPECT_EQ(fegetround(), FE_UPWARD);
  fesetround(FE_TONEAREST);
  stopping = true;
  loop.Notify();
  loop.Join();
  EXPECT_GT(turns[std::this_thread::get_id()], 0);
}

TEST_F(SharedLoopTest, WorkIsDoneWithNobodyWaiting) {
  Call();
  ++asked;
  loop.Notify();
  for (const double end = MonotonicSeconds() + 30; served < asked; std::this_thread::yield())
    ASSERT_LT(MonotonicSeconds(), end);
}

TEST_F(SharedLoopTest, ServesSeveralCallersAndReleasesThemAtItsEnd) {
  std::vector<std::jthread> callers(4);
  for (std::jthread& caller : callers) {
    caller = std::jthread([this] {
      for (int call = 0; call < 500; ++call) Call();
    });
  }
  callers.clear();
  EXPECT_EQ(served, 2000);
  loop.Await([] { return false; }, MonotonicSeconds() + 0.01);
  std::jthread waiter([this] {
    while (!finished) loop.Await([] { return false; }, INFINITY);
  });
  stopping = true;
  loop.Notify();
}

}  // namespace
}  // namespace gradwire
