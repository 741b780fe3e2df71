#pragma once

#include <httplib.h>

#include <array>

#include "common/transport/certificates.h"
#include "common/transport/endpoint.h"

namespace gradwire::http {

// A client's socket, from which httplib reads requests. The library's own stream bounds neither the
// bytes nor the time that a request may take, and forgets what has arrived of the next one.
class SocketStream : public httplib::Stream {
 public:
  // `stop` is a descriptor that becomes readable when the server stops.
  SocketStream(Descriptor socket, int stop);

  // Waits for a request to begin. False if the client has gone, the time is up or the server stops.
  bool AwaitRequest(double seconds);
  // Call it once, after the first AwaitRequest. If the client has begun a TLS handshake, the stream
  // uses TLS from now on, and this returns true.
  bool AcceptTls(SSL_CTX* context);

  // The stream seems to end after this many further bytes or seconds.
  void Limit(size_t bytes, double seconds);
  bool ran_out_of_bytes() const { return bytes_left_ == 0; }
  bool ran_out_of_time() const;

  // Sends what has been written.
  bool Flush();
  // Ends the connection so that the client gets the last response, even if it is still sending.
  void Close();

  const Endpoint& own() const { return own_; }
  const Endpoint& peer() const { return peer_; }

  bool is_readable() const override { return true; }
  bool is_writable() const override { return true; }
  ssize_t read(char* data, size_t size) override;
  ssize_t write(const char* data, size_t size) override;
  void get_remote_ip_and_port(std::string& ip, int& port) const override;
  void get_local_ip_and_port(std::string& ip, int& port) const override;
  socket_t socket() const override { return socket_.get(); }

 private:
  // Follows a call on `bio_` that has moved no byte, and returns whether to try it again.
  bool AwaitRetry() const;

  const Descriptor socket_;
  const int stop_;
  const Endpoint own_;
  const Endpoint peer_;
  Owned<BIO> bio_;
  std::array<char, 16 << 10> buffer_{};
  absl::string_view unread_;
  std::string unsent_;
  size_t bytes_left_ = 0;
  double deadline_ = 0;
};

}  // namespace gradwire::http
