#pragma once

#include <functional>
#include <list>
#include <thread>
#include <vector>

#include "common/transport/gate.h"
#include "common/transport/handshake.h"

namespace gradwire {

// Accepts a server's connections on a thread of its own, and hands on those that may be used. A
// connection's first byte tells Gradwire's handshake from a stock client's TLS or HTTP/2. It is
// internal to the Transport.
class Listener {
 public:
  // What a client speaks on a connection that is handed over.
  enum Protocol { kDirect, kHttp2, kTls };
  using HandOver = std::function<void(Descriptor socket, Protocol protocol)>;

  // `sockets` are listening already. `direct_method` is ServerHandshake's.
  Listener(std::vector<Descriptor> sockets, const Access& access, std::string direct_method,
           Gate& gate, HandOver hand_over);
  // Closes the sockets that have not been handed over.
  ~Listener();

  absl::Status Start();

 private:
  // A connection that has not been handed over yet.
  struct Arrival {
    Descriptor socket;
    double since = 0;
    std::optional<ServerHandshake> handshake;
    // This much of the handshake's next message has come.
    std::string message;
  };

  void Serve();
  void Accept(const Descriptor& listening);
  // Stops accepting for a moment, and now and then logs why.
  void Pause(const std::string& reason);
  // These two return whether the connection has more to say to the Listener.
  bool Read(Arrival& arrival);
  bool ContinueHandshake(Arrival& arrival);
  void HandOverStockClient(Descriptor socket, bool tls);

  const std::vector<Descriptor> sockets_;
  const Access& access_;
  const std::string direct_method_;
  Gate& gate_;
  const HandOver hand_over_;

  // The oldest arrival is first.
  std::list<Arrival> arrivals_;
  double paused_until_ = 0;
  double next_log_ = 0;
  // The log's last word is that connections are not being accepted.
  bool pause_logged_ = false;
  // Writing to this eventfd ends the thread.
  Descriptor stop_;
  std::thread thread_;
};

}  // namespace gradwire
