#include "common/transport/transport.h"

#include <random>
#include <thread>

#include "common/base/clock.h"
#include "common/transport/endpoint.h"
#include "common/transport/stream.h"
#include "common/transport/testing.h"

namespace gradwire {
namespace {

TEST(FrameTest, IsALengthAHeaderAndAPayloadThatIsNotCopied) {
  const Frame frame{"head", From("payload")};
  const Payload message = EncodeFrame(frame);
  EXPECT_EQ(Join(message), std::string("\4\0\0\0headpayload", 15));
  const Frame decoded = Must(DecodeFrame(message));
  EXPECT_EQ(decoded.header, "head");
  EXPECT_EQ(Join(decoded.payload), "payload");
  EXPECT_TRUE(decoded.payload.chunks()[0].bytes.data() == frame.payload.chunks()[0].bytes.data());
  EXPECT_FALSE(decoded.followed);
  EXPECT_TRUE(Must(DecodeFrame(EncodeFrame({.followed = true}))).followed);
  EXPECT_EQ(Must(DecodeFrame(EncodeFrame({}))).size(), 0);
}

TEST(FrameTest, ALengthThatCannotBeRightIsRefused) {
  const std::string message = Join(EncodeFrame({"head"}));
  for (size_t size = 0; size < message.size(); ++size) {
    EXPECT_ERROR(DecodeFrame(From(message.substr(0, size))),
                 size < 4 ? "too short" : "claims 4 bytes, but only");
  }
  EXPECT_OK(DecodeFrame(EncodeFrame({std::string(kMaxHeaderBytes, 'x')})).status());
  EXPECT_ERROR(DecodeFrame(EncodeFrame({std::string(kMaxHeaderBytes + 1, 'x')})),
               "beside its payload");
}

// A channel with no peer, which has room for as many frames as the test says.
struct FakeChannel : Channel {
  using Channel::receiver;

  bool writable() const override { return sent.size() < room; }
  void Send(Frame frame) override { sent += frame.header; }
  void SetPaused(bool) override {}
  void StopReceiving() override {}
  void Close(const absl::Status& status) override { closed = status; }
  void Cancel() override {}
  bool finished() const override { return false; }

  size_t room = 0;
  std::string sent;
  std::optional<absl::Status> closed;
};

TEST(StreamTest, WaitsForRoomInAnyChannelBeforeItCloses) {
  FakeChannel channel;
  int frames = 0;
  Stream stream(channel, {.on_frame = [&](const Frame&) { ++frames; }});
  for (const char* header : {"a", "b", "c"}) stream.Send({header});
  stream.Flush();
  EXPECT_EQ(channel.sent, "");
  channel.room = 2;
  channel.receiver().OnWritable();
  channel.receiver().OnFrame({});
  EXPECT_EQ(channel.sent, "ab");
  EXPECT_FALSE(channel.closed);

  stream.Close(Refused("no"));
  stream.Send({"d"});
  EXPECT_FALSE(channel.closed);
  channel.room = 10;
  channel.receiver().OnWritable();
  channel.receiver().OnFrame({});
  EXPECT_EQ(channel.sent, "abc");
  EXPECT_EQ(channel.closed, Refused("no"));
  EXPECT_EQ(frames, 1);
}

TEST(EndpointTest, ParsesHostsAndPorts) {
  EXPECT_EQ(Must(ParseEndpoint("[::1]:80")).host, "::1");
  EXPECT_EQ(Must(ParseEndpoint("[::1]:80")).ToString(), "[::1]:80");
  EXPECT_EQ(Must(ParseEndpoint("node-1:0")).port, 0);
  for (const char* bad : {"", "a", ":80", "a:", "a:65536", "a:-1", "::1:80", "http://a:80"}) {
    EXPECT_ERROR(ParseEndpoint(bad), "host:port") << bad;
  }
  EXPECT_ERROR(CheckEndpointsFlag({"a:1", "a:1"}), "a:1 twice");
}

struct EveryChannelTest : TransportTest, testing::WithParamInterface<Route> {
  EveryChannelTest() : TransportTest(GetParam()) {}
};
INSTANTIATE_TEST_SUITE_P(, EveryChannelTest,
                         testing::Values(Route::kAuto, Route::kTcp, Route::kGrpc));

TEST_P(EveryChannelTest, CarriesFramesOfAnySizeInOrderThenTheStatus) {
  near = client.Connect(address);
  std::string large(5 << 20, 'a');
  large.back() = 'z';
  client.Send(near, {"\x10\x01", From(large)});
  client.Send(near, {std::string(100'000, 'h')});
  far = Await(server).stream;
  EXPECT_TRUE(Join(Await(server).frame.payload) == large);
  EXPECT_TRUE(Await(server).frame.header == std::string(100'000, 'h'));

  for (int i = 0; i < 60; ++i) server.Send(far, {"", From(BytesOf(i))});
  server.Close(far, Refused("no"));
  std::vector<Frame> held(60);
  for (Frame& frame : held) frame = Await(client).frame;
  EXPECT_EQ(Await(client).status, Refused("no"));
  for (int i = 0; i < 60; ++i) {
    EXPECT_TRUE(Join(held[i].payload) == BytesOf(i)) << i;
    EXPECT_EQ(held[i].followed, i < 59);
  }
}

TEST_P(EveryChannelTest, AServerMayCloseBeforeTheClientHasSaidAnything) {
  client.Connect(address);
  far = Await(server).stream;
  server.Send(far, {"\x10\x03"});
  server.Close(far, Refused("no"));
  EXPECT_EQ(Await(client).frame.header, "\x10\x03");
  EXPECT_EQ(Await(client).status, Refused("no"));
}

TEST_P(EveryChannelTest, AClientsLastFramesArriveThoughItClosesAtOnce) {
  near = client.Connect(address);
  client.Send(near, {"\x10\x01", From(BytesOf(7))});
  client.Close(near);
  Await(server);
  EXPECT_TRUE(Join(Await(server).frame.payload) == BytesOf(7));
  EXPECT_EQ(Await(server).kind, Event::kClosed);
}

TEST_P(EveryChannelTest, APeerThatIsGoneEndsTheStream) {
  auto other = std::make_unique<Transport>(kTrainMethod, GetParam());
  other->Send(other->Connect(address), {"\x10\x01"});
  for (std::optional<Event> event; !event || event->kind != Event::kFrame;) {
    other->Next(absl::Milliseconds(1));
    event = server.Next(absl::Milliseconds(1));
  }
  other.reset();
  EXPECT_EQ(Await(server).kind, Event::kClosed);
}

TEST_P(EveryChannelTest, EarlierTurnsOvertakeButNeverPassAFrameWithNone) {
  near = client.Connect(address);
  const uint32_t turns[] = {3, 2, 3, 1, 0, 2, 1};
  for (char i = 0; i < 7; ++i) client.Send(near, {std::string{0x10, i}, {}, turns[int{i}]});
  Await(server);
  for (const char i : {3, 1, 0, 2, 4, 6, 5}) EXPECT_EQ(Await(server).frame.header[1], i);
}

TEST_P(EveryChannelTest, PacedStreamsOnSeveralThreadsStayLevelAndWhole) {
  ThreadPool pool(2);
  Transport paced(kTrainMethod, GetParam());
  paced.UseThreads(pool);
  paced.Pace(absl::Hours(1));
  const std::string bound = Must(paced.Listen("127.0.0.1:0")), block(400'000, 'x');
  Transport slow(kTrainMethod, GetParam());
  for (Transport* side : {&slow, &client}) {
    const StreamId stream = side->Connect(bound);
    for (int i = 0; i < 50; ++i) side->Send(stream, {side == &slow ? "slow" : "fast", From(block)});
  }
  // The fast one starts once the slow one has, and is served twenty times as often.
  std::map<std::string, int> counts;
  const double end = MonotonicSeconds() + 60;
  for (int turn = 0; counts["slow"] < 50 || counts["fast"] < 50; ++turn) {
    ASSERT_LT(MonotonicSeconds(), end);
    if (turn % 20 == 0) slow.Next(absl::ZeroDuration());
    if (counts["slow"] > 0) client.Next(absl::ZeroDuration());
    const std::optional<Event> event = paced.Next(absl::ZeroDuration());
    if (!event || event->kind != Event::kFrame) continue;
    ASSERT_TRUE(Join(event->frame.payload) == block);
    ++counts[event->frame.header];
    ASSERT_LE(counts["fast"], counts["slow"] + 4);
  }
}

// The payload repeats one chunk, and so takes next to no memory.
Payload Mebibytes(int count) {
  const Payload one = From(std::string(1 << 20, 'x'));
  Payload payload;
  for (int i = 0; i < count; ++i) payload.Append(one.chunks()[0]);
  return payload;
}

// gRPC, which would first take in all of it, words its refusal otherwise.
TEST_P(EveryChannelTest, AClientRefusesAMessagePastTheLimitBeforeItHasAllCome) {
  Open();
  server.Send(far, {"", Mebibytes(2000)});
  EXPECT_EQ(Await(client).status, Exhausted("a message holds at most 104857600 bytes"));
}

TEST_P(EveryChannelTest, WakeEndsAWait) {
  Open();
  std::thread waker([&] { client.Wake(); });
  EXPECT_FALSE(client.Next(absl::Hours(1)));
  waker.join();
}

TEST_F(TransportTest, APayloadIsReceivedInPlaceUntilItsStreamIsClosed) {
  Open();
  std::string first(100'003, ' '), second(4 << 20, ' ');
  client.ReceiveInPlace([&](StreamId, const std::string&, size_t) {
    return Destination{{absl::MakeSpan(first), absl::MakeSpan(second)}, nullptr, true};
  });
  server.Send(far, {"", From(std::string(first.size(), 'a') + std::string(second.size(), 'b'))});
  EXPECT_EQ(Await(client).frame.payload.chunks()[1].bytes.data(), second.data());
  EXPECT_TRUE(first + second == std::string(first.size(), 'a') + std::string(second.size(), 'b'));

  server.Send(far, {"", From(std::string(first.size() + second.size(), 'c'))});
  ServeUntil([&] { return first[0] == 'c'; });
  client.Close(near);
  const std::string at_close = second;
  EXPECT_EQ(Await(server).kind, Event::kClosed);
  EXPECT_TRUE(second == at_close && second.back() == 'b');
}

// Two pservers do this. The token makes each side redeem a ticket of the other's.
TEST_F(TransportTest, TwoThatListenCanAlsoConnectToEachOther) {
  const Access access{.token = "token", .job_key = std::string(32, 'k')};
  Transport sides[] = {Transport(kTrainMethod, Route::kAuto, access),
                       Transport(kTrainMethod, Route::kAuto, access)};
  const std::string addresses[] = {Must(sides[0].Listen("127.0.0.1:0")),
                                   Must(sides[1].Listen("127.0.0.1:0"))};
  const std::string large(1 << 20, 'x');
  StreamId dialed[2];
  for (const int i : {0, 1}) {
    dialed[i] = sides[i].Connect(addresses[1 - i]);
    sides[i].Send(dialed[i], {absl::StrCat("from ", i), From(large)});
  }
  // Each side echoes what comes on the stream that it has accepted.
  std::string echoes[2];
  for (const double end = MonotonicSeconds() + 30; echoes[0].empty() || echoes[1].empty();) {
    ASSERT_LT(MonotonicSeconds(), end);
    for (const int i : {0, 1}) {
      const std::optional<Event> event = sides[i].Next(absl::Milliseconds(1));
      if (!event || event->kind == Event::kAccepted) continue;
      ASSERT_TRUE(Join(event->frame.payload) == large) << event->status;
      if (event->stream == dialed[i]) {
        echoes[i] = event->frame.header;
      } else {
        sides[i].Send(event->stream, event->frame);
      }
    }
  }
  EXPECT_THAT(echoes, testing::ElementsAre("from 0", "from 1"));
}

TEST_F(TransportTest, APublicMethodIsAnsweredWithoutAnEvent) {
  server.Answer(kStatusMethod, [] { return "answer"; });
  Transport asker(kStatusMethod);
  asker.Ask(address);
  std::vector<Event> events;
  for (const double end = MonotonicSeconds() + 30; events.size() < 2;) {
    ASSERT_LT(MonotonicSeconds(), end);
    EXPECT_FALSE(server.Next(absl::Milliseconds(1)));
    if (std::optional<Event> event = asker.Next(absl::Milliseconds(1))) events.push_back(*event);
  }
  EXPECT_EQ(events[0].frame.header, "answer");
  EXPECT_EQ(events[1].kind, Event::kClosed);
  EXPECT_OK(events[1].status);
}

TEST_F(TransportTest, ASecondServerCannotShareThePort) {
  EXPECT_ERROR(Transport(kTrainMethod).Listen(address), "Address already in use");
}

TEST_F(TransportTest, AClosedPortIsUnavailable) {
  const PortReservation closed = Must(ReservePort({"127.0.0.1", 0}));
  client.Connect(absl::StrCat("127.0.0.1:", closed.port));
  EXPECT_TRUE(absl::IsUnavailable(Await(client).status));
}

TEST_P(EveryChannelTest, AQueueIsBounded) {
  Open();
  server.SetQueueLimit(1 << 20);
  for (int i = 0; i < 20; ++i) server.Send(far, {"", From(std::string(100'000, 'x'))});
  EXPECT_TRUE(absl::IsResourceExhausted(Await(server).status));
}

TEST_P(EveryChannelTest, AnIdleClientIsNotBlamedForWhatAnotherOfItsProcessReads) {
  Transport before(kTrainMethod, GetParam()), after(kTrainMethod, GetParam());
  const auto connect = [&](Transport& side) {
    side.Connect(address);
    std::optional<Event> event;
    while (!(event = server.Next(absl::Milliseconds(1)))) side.Next(absl::Milliseconds(1));
    return event->stream;
  };
  connect(before);
  far = connect(client);
  connect(after);
  for (int i = 0; i < 40; ++i) {
    server.Send(far, {"", Mebibytes(10)});
    EXPECT_EQ(Await(client).frame.payload.size(), 10 << 20);
    for (Transport* idle : {&before, &after}) EXPECT_FALSE(idle->Next(absl::Milliseconds(10)));
  }
}

}  // namespace
}  // namespace gradwire
