#include "common/transport/socket_pipe.h"

#include <sys/epoll.h>
#include <sys/socket.h>

#include <cerrno>

#include "common/transport/resources.h"

namespace gradwire {
namespace {

msghdr MessageOf(absl::Span<const iovec> pieces) {
  return {.msg_iov = const_cast<iovec*>(pieces.data()), .msg_iovlen = pieces.size()};
}

// Interprets the result of a call that was to move these pieces, and sets `has_more` to whether
// another call may move more.
absl::StatusOr<size_t> Moved(ssize_t count, absl::Span<const iovec> pieces, bool& has_more) {
  if (count < 0 && errno != EAGAIN)
    return absl::UnavailableError("the connection broke: " + DescribeError(errno));
  ssize_t wanted = 0;
  for (const iovec& piece : pieces) wanted += piece.iov_len;
  has_more = count == wanted;
  return std::max<ssize_t>(count, 0);
}

}  // namespace

absl::StatusOr<size_t> SocketPipe::Read(absl::Span<const iovec> pieces, bool) {
  msghdr message = MessageOf(pieces);
  const ssize_t count = recvmsg(socket(), &message, MSG_DONTWAIT);
  if (count == 0) return ConnectionClosed();
  return Moved(count, pieces, readable_);
}

absl::StatusOr<size_t> SocketPipe::Write(absl::Span<const iovec> pieces) {
  const msghdr message = MessageOf(pieces);
  return Moved(sendmsg(socket(), &message, MSG_DONTWAIT | MSG_NOSIGNAL), pieces, writable_);
}

uint32_t SocketPipe::watched_events() const { return EPOLLIN | EPOLLOUT | EPOLLRDHUP; }

void SocketPipe::OnEvents(uint32_t events) {
  readable_ |= (events & EPOLLIN) != 0;
  writable_ |= (events & EPOLLOUT) != 0;
  // The end of the bytes has no event of its own after a short read.
  ending_ |= (events & (EPOLLRDHUP | EPOLLHUP | EPOLLERR)) != 0;
}

}  // namespace gradwire
