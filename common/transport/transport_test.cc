#include "common/transport/transport.h"

#include <fstream>
#include <thread>

#include "common/base/clock.h"
#include "common/base/testing.h"
#include "common/transport/endpoint.h"
#include "common/transport/memory_offer.h"
#include "common/transport/stream.h"

namespace gradwire {
namespace {

using Event = Transport::Event;

std::string Join(const Payload& payload) {
  std::string bytes(payload.size(), ' ');
  PayloadReader(payload).CopyTo(bytes.data(), bytes.size());
  return bytes;
}

Payload From(const std::string& bytes) {
  Payload payload;
  payload.AppendCopy(bytes);
  return payload;
}

TEST(FrameTest, IsALengthAHeaderAndAPayloadThatIsNotCopied) {
  const Frame frame{"head", From("payload")};
  const Payload message = EncodeFrame(frame);
  EXPECT_EQ(Join(message), std::string("\4\0\0\0headpayload", 15));
  const Frame decoded = Must(DecodeFrame(message));
  EXPECT_EQ(decoded.header, "head");
  EXPECT_EQ(Join(decoded.payload), "payload");
  EXPECT_TRUE(decoded.payload.chunks()[0].bytes.data() == frame.payload.chunks()[0].bytes.data());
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

  bool writable() const override { return true; }
  bool TrySend(const Frame& frame, const SendOptions& options) override {
    if (options.may_wait && sent.size() >= room) return false;
    sent += frame.header;
    return true;
  }
  void Acknowledge() override {}
  void Close(const absl::Status& status) override { closed = status; }
  void Cancel() override {}

  size_t room = 0;
  std::string sent;
  std::optional<absl::Status> closed;
};

TEST(StreamTest, WaitsForRoomInAnyChannelUntilItCloses) {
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
  stream.Flush();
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

struct TransportTest : testing::Test {
  // Serves both sides until `side` has an event. The other side must have none.
  Event Await(Transport& side) {
    for (const double end = MonotonicSeconds() + 30; MonotonicSeconds() < end;) {
      if (std::optional<Event> event = side.Next(absl::Milliseconds(1))) return *event;
      EXPECT_FALSE((&side == &server ? client : server).Next(absl::Milliseconds(1)));
    }
    throw std::runtime_error("no event");
  }

  Transport server{kTrainMethod}, client{kTrainMethod};
  const std::string address = Must(server.Listen("127.0.0.1:0"));
};

TEST_F(TransportTest, CarriesLargeFramesInOrderThenTheStatus) {
  const StreamId near = client.Connect(address);
  const StreamId far = Await(server).stream;
  std::string large(5 << 20, 'a');
  large.back() = 'z';
  client.Send(near, {"\x10\x01", From(large)});
  client.Send(near, {"\x10\x02"});
  EXPECT_TRUE(Join(Await(server).frame.payload) == large);
  EXPECT_EQ(Await(server).frame.header, "\x10\x02");

  server.Send(far, {"\x10\x03"});
  server.Close(far, Refused("no"));
  EXPECT_EQ(Await(client).frame.header, "\x10\x03");
  EXPECT_EQ(Await(client).status, Refused("no"));
}

int SharedMappings() {
  int count = 0;
  std::ifstream maps("/proc/self/maps");
  for (std::string line; std::getline(maps, line);)
    count += line.find("memfd:gradwire") != std::string::npos;
  return count;
}

// It sends more than the shared memory holds, to a reader that lets go of each frame and to one
// that does not.
TEST_F(TransportTest, SharedMemoryCarriesFramesInOrderAndEndsWithItsStream) {
  const StreamId near = client.Connect(address);
  const StreamId far = Await(server).stream;
  server.Send(far, {"\x10\x01"});
  Await(client);
  EXPECT_EQ(SharedMappings(), 2);
  const auto bytes = [](int i) { return std::string(i * 77'777 % 1'500'000, char(i)) + "end"; };
  for (const bool holds : {false, true}) {
    for (int i = 0; i < 60; ++i) client.Send(near, {"\x10\x02", From(bytes(i))});
    std::vector<Frame> held;
    for (int i = 0; i < 60; ++i) {
      held.push_back(Await(server).frame);
      EXPECT_TRUE(Join(held.back().payload) == bytes(i)) << i;
      if (!holds) held.clear();
    }
    for (size_t i = 0; i < held.size(); ++i) EXPECT_TRUE(Join(held[i].payload) == bytes(i)) << i;
  }
  for (int i = 0; i < 60; ++i) server.Send(far, {"", From(bytes(i))});
  server.Close(far);
  for (int i = 0; i < 60; ++i) EXPECT_TRUE(Join(Await(client).frame.payload) == bytes(i)) << i;
  EXPECT_EQ(Await(client).kind, Event::kClosed);
  for (int i = 0; i < 3000 && SharedMappings() > 0; ++i) {
    server.Next(absl::Milliseconds(5));
    client.Next(absl::Milliseconds(5));
  }
  EXPECT_EQ(SharedMappings(), 0);
}

TEST_F(TransportTest, EitherEndCanInsistOnTcp) {
  Transport plain(kTrainMethod, Route::kTcp);
  plain.Connect(address);
  client.Connect(Must(plain.Listen("127.0.0.1:0")));
  for (int accepted = 0; accepted < 2;) {
    for (Transport* side : {&plain, &server, &client})
      accepted += side->Next(absl::Milliseconds(1)).has_value();
  }
  EXPECT_EQ(SharedMappings(), 0);
}

TEST_F(TransportTest, EarlierTurnsOvertakeButNeverPassAFrameWithNone) {
  const StreamId near = client.Connect(address);
  const uint32_t turns[] = {3, 2, 3, 1, 0, 2, 1};
  for (char i = 0; i < 7; ++i) client.Send(near, {std::string{0x10, i}, {}, turns[int{i}]});
  Await(server);
  for (const char i : {3, 1, 0, 2, 4, 6, 5}) EXPECT_EQ(Await(server).frame.header[1], i);
}

TEST(SharedMemoryTest, NeedsTheSecretAndRefusesSlotsThatWereNotFilled) {
  const MemoryOffer offer = MemoryOffer::Make().value();
  const std::string name = offer.text().substr(0, 32);
  EXPECT_EQ(GrantMemory(name), nullptr);
  EXPECT_EQ(GrantMemory(std::string(64, '0')), nullptr);
  const auto stranger = GrantMemory(name + std::string(32, '0'));
  EXPECT_EQ(offer.Collect(), nullptr);

  const Frame large{"\x10\x01", From(std::string(100'000, 'x'))};
  const auto server = GrantMemory(offer.text());
  EXPECT_EQ(server->Pack(large, true).value().size(), large.size());
  const auto client = offer.Collect();
  const Frame packed = server->Pack(large, true).value();
  EXPECT_LT(packed.size(), 20);
  for (size_t i = 3; i < 9; ++i) {
    Frame damaged = packed;
    damaged.header[i] ^= 0x40;
    EXPECT_ERROR(client->Unpack(damaged), "shared memory that was not filled") << i;
  }
  EXPECT_ERROR(client->Unpack({packed.header.substr(0, 5)}), "shared memory");
  {
    const Frame unpacked = Must(client->Unpack(packed));
    EXPECT_EQ(unpacked.header, large.header);
    EXPECT_EQ(Join(unpacked.payload), Join(large.payload));
  }
  EXPECT_ERROR(client->Unpack(packed), "shared memory that was not filled");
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

TEST_F(TransportTest, AQueueIsBounded) {
  client.Connect(address);
  const StreamId far = Await(server).stream;
  server.SetQueueLimit(1 << 20);
  for (int i = 0; i < 20; ++i) server.Send(far, {"", From(std::string(100'000, 'x'))});
  EXPECT_TRUE(absl::IsResourceExhausted(Await(server).status));
}

// The payload repeats one chunk, and so takes next to no memory.
Payload Mebibytes(int count) {
  const Payload one = From(std::string(1 << 20, 'x'));
  Payload payload;
  for (int i = 0; i < count; ++i) payload.Append(one.chunks()[0]);
  return payload;
}

// gRPC, which would first take in all of it, words its refusal otherwise.
TEST_F(TransportTest, AClientRefusesAMessagePastTheLimitBeforeItHasAllCome) {
  client.Connect(address);
  server.Send(Await(server).stream, {"", Mebibytes(2000)});
  EXPECT_EQ(Await(client).status, Exhausted("a message holds at most 104857600 bytes"));
}

TEST_F(TransportTest, AnIdleClientIsNotBlamedForWhatAnotherOfItsProcessReads) {
  Transport before(kTrainMethod), after(kTrainMethod);
  const auto connect = [&](Transport& side) {
    side.Connect(address);
    std::optional<Event> event;
    while (!(event = server.Next(absl::Milliseconds(1)))) side.Next(absl::Milliseconds(1));
    return event->stream;
  };
  connect(before);
  const StreamId far = connect(client);
  connect(after);
  for (int i = 0; i < 40; ++i) {
    server.Send(far, {"", Mebibytes(10)});
    EXPECT_EQ(Await(client).frame.payload.size(), 10 << 20);
    for (Transport* idle : {&before, &after}) EXPECT_FALSE(idle->Next(absl::Milliseconds(10)));
  }
}

TEST_F(TransportTest, WakeEndsAWait) {
  std::thread waker([&] { client.Wake(); });
  EXPECT_FALSE(client.Next(absl::Hours(1)));
  waker.join();
}

}  // namespace
}  // namespace gradwire
