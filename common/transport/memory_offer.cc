#include "common/transport/memory_offer.h"

#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>

#include "absl/strings/ascii.h"
#include "common/base/fingerprint.h"
#include "common/base/machine.h"

namespace gradwire {
namespace {

// An offer's text is the socket's name and then the secret, each this many hex digits.
constexpr size_t kDigits = 32;

Descriptor NewSocket() {
  return Descriptor(socket(AF_UNIX, SOCK_SEQPACKET | SOCK_NONBLOCK | SOCK_CLOEXEC, 0));
}

// `call` is bind or connect. The name is abstract: it has no file, and dies with its process.
template <typename Call>
bool AtOfferedName(Call call, const Descriptor& socket, absl::string_view offer) {
  const std::string name = absl::StrCat("gradwire-", offer.substr(0, kDigits));
  sockaddr_un address{AF_UNIX};
  name.copy(address.sun_path + 1, name.size());
  return call(socket.get(), reinterpret_cast<const sockaddr*>(&address),
              offsetof(sockaddr_un, sun_path) + 1 + name.size()) == 0;
}

bool IsSameUser(const Descriptor& socket) {
  ucred peer{};
  socklen_t size = sizeof peer;
  return getsockopt(socket.get(), SOL_SOCKET, SO_PEERCRED, &peer, &size) == 0 &&
         peer.uid == geteuid();
}

// A message on the Unix socket holds the secret and one descriptor.
struct FileMessage {
  char secret[kDigits] = {};
  alignas(cmsghdr) char control[CMSG_SPACE(sizeof(int))] = {};
  iovec text{secret, sizeof secret};
  msghdr header{
      .msg_iov = &text, .msg_iovlen = 1, .msg_control = control, .msg_controllen = sizeof control};
};

bool SendFile(const Descriptor& socket, absl::string_view secret, int file) {
  FileMessage message;
  secret.copy(message.secret, kDigits);
  cmsghdr* rights = CMSG_FIRSTHDR(&message.header);
  *rights = {CMSG_LEN(sizeof file), SOL_SOCKET, SCM_RIGHTS};
  std::memcpy(CMSG_DATA(rights), &file, sizeof file);
  return sendmsg(socket.get(), &message.header, MSG_NOSIGNAL) == kDigits;
}

Descriptor ReceiveFile(const Descriptor& socket, absl::string_view secret) {
  FileMessage message;
  // Padding would leave room for a second descriptor.
  message.header.msg_controllen = CMSG_LEN(sizeof(int));
  if (recvmsg(socket.get(), &message.header, MSG_CMSG_CLOEXEC) < 0) return {};
  const cmsghdr* rights = CMSG_FIRSTHDR(&message.header);
  if (rights == nullptr || rights->cmsg_type != SCM_RIGHTS ||
      rights->cmsg_len != CMSG_LEN(sizeof(int))) {
    return {};
  }
  int number = -1;
  std::memcpy(&number, CMSG_DATA(rights), sizeof number);
  Descriptor file(number);
  return absl::string_view(message.secret, kDigits) == secret ? std::move(file) : Descriptor();
}

}  // namespace

std::optional<MemoryOffer> MemoryOffer::Make() {
  MemoryOffer offer;
  while (offer.text_.size() < 2 * kDigits) offer.text_ += ToHex(RandomId());
  offer.listener_ = NewSocket();
  if (!AtOfferedName(bind, offer.listener_, offer.text_) || listen(offer.listener_.get(), 4) != 0)
    return std::nullopt;
  return offer;
}

std::unique_ptr<SharedMemory> MemoryOffer::Collect() const {
  // Anyone on the host can see the name, but only the server has heard the secret.
  for (int caller = 0; caller < 8; ++caller) {
    const Descriptor socket(
        accept4(listener_.get(), nullptr, nullptr, SOCK_NONBLOCK | SOCK_CLOEXEC));
    if (!socket.valid()) break;
    if (!IsSameUser(socket)) continue;
    const Descriptor file = ReceiveFile(socket, absl::string_view(text_).substr(kDigits));
    if (file.valid()) return SharedMemory::Map(file, false);
  }
  return nullptr;
}

std::unique_ptr<SharedMemory> GrantMemory(absl::string_view offer) {
  if (offer.size() != 2 * kDigits || !std::all_of(offer.begin(), offer.end(), absl::ascii_isxdigit))
    return nullptr;
  const Descriptor socket = NewSocket();
  if (!AtOfferedName(connect, socket, offer) || !IsSameUser(socket)) return nullptr;
  const Descriptor file = SharedMemory::NewFile();
  std::unique_ptr<SharedMemory> memory = SharedMemory::Map(file, true);
  if (!memory || !SendFile(socket, offer.substr(kDigits), file.get())) return nullptr;
  return memory;
}

}  // namespace gradwire
