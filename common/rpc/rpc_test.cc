#include <random>
#include <thread>

#include "common/base/clock.h"
#include "common/base/testing.h"
#include "common/rpc/endpoint.h"
#include "common/rpc/transport.h"
#include "proto/pserver.pb.h"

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

TEST_F(TransportTest, WakeEndsAWait) {
  std::thread waker([&] { client.Wake(); });
  EXPECT_FALSE(client.Next(absl::Hours(1)));
  waker.join();
}

}  // namespace
}  // namespace gradwire
