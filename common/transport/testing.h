// A server and a client on loopback, and payloads to send between them, for the Transport's tests.

#pragma once

#include <stdexcept>

#include "common/base/clock.h"
#include "common/base/testing.h"
#include "common/transport/transport.h"

namespace gradwire {

using Event = Transport::Event;

inline std::string Join(const Payload& payload) {
  std::string bytes(payload.size(), ' ');
  PayloadReader(payload).CopyTo(bytes.data(), bytes.size());
  return bytes;
}

inline Payload From(const std::string& bytes) {
  Payload payload;
  payload.AppendCopy(bytes);
  return payload;
}

inline std::string BytesOf(int i) { return std::string(i * 77'777 % 1'500'000, char(i)) + "end"; }

// Two transports of one route.
struct TransportTest : testing::Test {
  explicit TransportTest(Route route = Route::kAuto)
      : server(kTrainMethod, route), client(kTrainMethod, route) {}

  // Serves both sides until `side` has an event. The other side must have none.
  Event Await(Transport& side) {
    for (const double end = MonotonicSeconds() + 30; MonotonicSeconds() < end;) {
      if (std::optional<Event> event = side.Next(absl::Milliseconds(1))) return *event;
      EXPECT_FALSE((&side == &server ? client : server).Next(absl::ZeroDuration()));
    }
    throw std::runtime_error("no event");
  }

  // Opens a stream, and waits until it is on its last channel.
  void Open() {
    near = client.Connect(address);
    far = Await(server).stream;
    client.Send(near, {"\x10\x01"});
    Await(server);
  }

  // Serves both sides until the condition holds, or 30 seconds have passed. Neither has an event.
  void ServeUntil(const std::function<bool()>& condition) {
    for (const double end = MonotonicSeconds() + 30; !condition() && MonotonicSeconds() < end;) {
      for (Transport* side : {&server, &client}) EXPECT_FALSE(side->Next(absl::Milliseconds(1)));
    }
  }

  Transport server, client;
  const std::string address = Must(server.Listen("127.0.0.1:0"));
  StreamId near = 0, far = 0;
};

}  // namespace gradwire
