#include "common/http/socket_stream.h"

#include <openssl/err.h>
#include <poll.h>

#include "common/base/clock.h"

namespace gradwire::http {
namespace {

// Returns whether the first descriptor is ready. The others only end the wait.
bool Poll(std::vector<pollfd> descriptors, double deadline) {
  while (true) {
    const double left = deadline - MonotonicSeconds();
    if (left <= 0) return false;
    if (poll(descriptors.data(), descriptors.size(), int(left * 1000) + 1) > 0)
      return descriptors[0].revents != 0;
  }
}

}  // namespace

SocketStream::SocketStream(Descriptor socket, int stop)
    : socket_(std::move(socket)),
      stop_(stop),
      own_(LocalEnd(socket_.get())),
      peer_(RemoteEnd(socket_.get())),
      bio_(BIO_new_socket(socket_.get(), BIO_NOCLOSE), BIO_free_all) {}

bool SocketStream::AwaitRequest(double seconds) {
  return !unread_.empty() || BIO_pending(bio_.get()) > 0 ||
         Poll({{socket_.get(), POLLIN}, {stop_, POLLIN}}, MonotonicSeconds() + seconds);
}

bool SocketStream::AcceptTls(SSL_CTX* context) {
  char first = 0;
  recv(socket_.get(), &first, 1, MSG_PEEK);
  if (context == nullptr || first != SSL3_RT_HANDSHAKE) return false;
  BIO* const tls = BIO_new_ssl(context, 0);
  GW_CHECK(tls != nullptr);
  bio_.reset(BIO_push(tls, bio_.release()));
  return true;
}

void SocketStream::Limit(size_t bytes, double seconds) {
  bytes_left_ = bytes;
  deadline_ = MonotonicSeconds() + seconds;
}

bool SocketStream::ran_out_of_time() const { return MonotonicSeconds() >= deadline_; }

bool SocketStream::AwaitRetry() const {
  ERR_clear_error();
  const int16_t event = BIO_should_write(bio_.get()) ? POLLOUT : POLLIN;
  return BIO_should_retry(bio_.get()) && Poll({{socket_.get(), event}}, deadline_);
}

ssize_t SocketStream::read(char* data, size_t size) {
  while (unread_.empty() && bytes_left_ > 0) {
    // The client may be waiting for "100 Continue".
    if (!unsent_.empty() && !Flush()) return -1;
    const int count = BIO_read(bio_.get(), buffer_.data(), buffer_.size());
    if (count <= 0 && !AwaitRetry()) return 0;
    unread_ = {buffer_.data(), size_t(std::max(count, 0))};
  }
  const size_t count = unread_.copy(data, std::min(size, bytes_left_));
  unread_.remove_prefix(count);
  bytes_left_ -= count;
  return count;
}

ssize_t SocketStream::write(const char* data, size_t size) {
  unsent_.append(data, size);
  return size;
}

bool SocketStream::Flush() {
  const std::string bytes = std::exchange(unsent_, {});
  for (absl::string_view rest = bytes; !rest.empty();) {
    size_t count = 0;
    if (BIO_write_ex(bio_.get(), rest.data(), rest.size(), &count) <= 0 && !AwaitRetry())
      return false;
    rest.remove_prefix(count);
  }
  return true;
}

void SocketStream::Close() {
  // Closing a socket with unread bytes resets the connection, and that can discard the response.
  constexpr double kLingerSeconds = 2;
  BIO_ssl_shutdown(bio_.get());
  ERR_clear_error();
  shutdown(socket_.get(), SHUT_WR);
  const double deadline = MonotonicSeconds() + kLingerSeconds;
  while (Poll({{socket_.get(), POLLIN}, {stop_, POLLIN}}, deadline) &&
         recv(socket_.get(), buffer_.data(), buffer_.size(), 0) > 0) {
  }
}

void SocketStream::get_remote_ip_and_port(std::string& ip, int& port) const {
  ip = peer_.host;
  port = peer_.port;
}

void SocketStream::get_local_ip_and_port(std::string& ip, int& port) const {
  ip = own_.host;
  port = own_.port;
}

}  // namespace gradwire::http
