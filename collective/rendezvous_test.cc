// A rendezvous over real gRPC, with a peer that sends nonsense.

#include "collective/rendezvous.h"

#include <future>
#include <random>

#include "common/base/testing.h"
#include "common/transport/endpoint.h"
#include "proto/internal/collective.pb.h"

namespace gradwire::collective {
namespace {

using Event = Transport::Event;

struct RendezvousTest : testing::Test {
  // In a world of three. The ranks only trade their addresses, so nothing listens there.
  auto Start(int rank) const {
    return std::async(std::launch::async, [this, rank] {
      const Options options{rank, 3, "127.0.0.1", port.port, absl::Minutes(4)};
      return ExchangeThroughMaster(options, {}, absl::StrCat("127.0.0.1:", rank + 1));
    });
  }

  Event Await() {
    if (std::optional<Event> event = peer.Next(absl::Minutes(1))) return *event;
    throw std::runtime_error("no event");
  }

  // The master's first answer, once it listens.
  Event Ask(const std::string& header) {
    for (;;) {
      const StreamId stream = peer.Connect(master);
      peer.Send(stream, {header});
      Event answer = Await();
      peer.Close(stream);
      peer.Drain();
      if (!absl::IsUnavailable(answer.status)) return answer;
    }
  }

  const PortReservation port = Must(ReservePort({"127.0.0.1", 0}));
  const std::string master = Endpoint{"127.0.0.1", port.port}.ToString();
  Transport peer{kRendezvousMethod, Route::kTcp};
};

TEST_F(RendezvousTest, DamagedHellosLeaveItUsable) {
  auto zero = Start(0);
  wire::PeerMessage message;
  wire::Hello& hello = *message.mutable_hello();
  hello.set_rank(1);
  hello.set_world_size(3);
  hello.set_address("127.0.0.1:9");
  const std::string whole = message.SerializeAsString();
  std::mt19937 random(1);
  int admitted = 0;
  for (int i = 0; i < 500; ++i) {
    std::string bytes = whole;
    bytes[random() % bytes.size()] = static_cast<char>(random());
    if (i % 4 == 0) bytes.resize(1 + random() % bytes.size());
    const Event answer = Ask(bytes);
    admitted += answer.kind == Event::kFrame;
    EXPECT_EQ(answer.status.ok(), answer.kind == Event::kFrame) << i;
  }
  // Another letter in the host leaves a Hello valid.
  EXPECT_GT(admitted, 10);
  EXPECT_LT(admitted, 250);
  auto one = Start(1), two = Start(2);
  for (auto* rank : {&zero, &one, &two}) {
    EXPECT_THAT(Must(rank->get()),
                testing::ElementsAre("127.0.0.1:1", "127.0.0.1:2", "127.0.0.1:3"));
  }
}

TEST_F(RendezvousTest, ABadListOfAddressesIsRefused) {
  Must(peer.Listen(master));
  const std::pair<std::vector<std::string>, std::string> cases[] = {
      {{"127.0.0.1:1", "127.0.0.1:2"}, "rank 0 gave 2 addresses for 3 ranks"},
      {{"127.0.0.1:1", "127.0.0.1:2", ""}, "rank 0's list: '' is not an address"},
      {{"[", "127.0.0.1:2", "127.0.0.1:3"}, "rank 0's list: '[' is not an address"}};
  for (const auto& [addresses, error] : cases) {
    auto one = Start(1);
    Event event = Await();
    while (event.kind != Event::kFrame) event = Await();
    wire::PeerMessage message;
    message.mutable_directory()->mutable_addresses()->Add(addresses.begin(), addresses.end());
    peer.Send(event.stream, {message.SerializeAsString()});
    peer.Close(event.stream);
    peer.Drain();
    EXPECT_ERROR(one.get(), error);
  }
}

}  // namespace
}  // namespace gradwire::collective
