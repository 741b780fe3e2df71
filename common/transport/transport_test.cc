#include "common/transport/transport.h"

#include <fstream>
#include <random>
#include <thread>

#include "common/base/clock.h"
#include "common/base/testing.h"
#include "common/transport/endpoint.h"
#include "common/transport/shared_memory.h"
#include "proto/internal/pserver.pb.h"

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

TEST(FrameTest, IsAnOrdinaryProtobufMessage) {
  v1::TrainerMessage message;
  message.set_generation(9);
  message.set_step(300);
  message.mutable_push()->add_blocks(4);
  const std::string header = message.SerializeAsString(), payload(70'000, 'x');
  message.set_payload(payload);
  EXPECT_EQ(Join(EncodeFrame({header, From(payload)})), message.SerializeAsString());

  const Frame payload_first =
      Must(DecodeFrame(From(Join(EncodeFrame({"", From(payload)})) + header)));
  EXPECT_EQ(payload_first.header, header);
  EXPECT_EQ(Join(payload_first.payload), payload);
}

TEST(FrameTest, RandomBytesAreRefusedOrKeepTheirMeaning) {
  std::mt19937 random(1);
  const char alphabet[] = {0x7a, 0x10, 0x09, 0x2a, 0x00, 0x01, 0x02, 0x03, '\x80', '\xff'};
  int accepted = 0;
  for (int i = 0; i < 20'000; ++i) {
    std::string bytes(random() % 12, ' ');
    for (char& byte : bytes) byte = alphabet[random() % sizeof alphabet];
    const absl::StatusOr<Frame> frame = DecodeFrame(From(bytes));
    v1::TrainerMessage whole, header;
    if (!frame.ok() || !whole.ParseFromString(bytes)) continue;
    ASSERT_TRUE(header.ParseFromString(frame->header));
    header.set_payload(Join(frame->payload));
    EXPECT_EQ(header.SerializeAsString(), whole.SerializeAsString());
    ++accepted;
  }
  EXPECT_GT(accepted, 100);
  EXPECT_ERROR(DecodeFrame(From("\x7a\x05xy")), "not valid protobuf");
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

// More than the shared memory holds, to a reader that lets go of each frame and to one that does
// not.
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

TEST(SharedMemoryTest, NeedsTheSecretAndRefusesFalseTickets) {
  const MemoryOffer offer = MemoryOffer::Make().value();
  const std::string name = offer.text().substr(0, 32);
  EXPECT_EQ(SharedMemory::Grant(name), nullptr);
  EXPECT_EQ(SharedMemory::Grant(std::string(64, '0')), nullptr);
  const auto stranger = SharedMemory::Grant(name + std::string(32, '0'));
  EXPECT_EQ(offer.Collect(), nullptr);

  const Frame large{"\x10\x01", From(std::string(100'000, 'x'))};
  const auto server = SharedMemory::Grant(offer.text());
  EXPECT_GT(server->Pack(large, true).value().size(), 100'000);
  const auto client = offer.Collect();
  const std::string ticket = Join(server->Pack(large, true).value());
  EXPECT_LT(ticket.size(), 20);
  for (size_t i = 3; i < 9; ++i) {
    std::string damaged = ticket;
    damaged[i] ^= 0x40;
    EXPECT_ERROR(client->Unpack(From(damaged)), "shared memory that was not filled") << i;
  }
  EXPECT_ERROR(client->Unpack(From(ticket.substr(0, 5))), "shared memory");
  EXPECT_EQ(Join(Must(client->Unpack(From(ticket))).payload), Join(large.payload));
  EXPECT_ERROR(client->Unpack(From(ticket)), "shared memory that was not filled");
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

// It takes no memory to speak of.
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
