#include "common/transport/shared_memory.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/un.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <bit>
#include <cstring>

#include "absl/strings/ascii.h"
#include "common/base/fingerprint.h"
#include "common/base/machine.h"

namespace gradwire {
namespace {

constexpr size_t kSlots = 32, kSlotBytes = 256 << 10;

constexpr int kSeals = F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL;
// An offer is the socket's name and then the secret, each this many hex digits.
constexpr size_t kDigits = 32;

// It follows a zero byte, with which no protobuf message begins.
struct Ticket {
  uint32_t bytes;
  // The payload fills these slots from the lowest up.
  uint32_t slots;
};

size_t SlotsFor(size_t bytes) { return (bytes + kSlotBytes - 1) / kSlotBytes; }

bool BeginsWithZero(const Payload& message) {
  char first = 1;
  if (message.size() > 0) PayloadReader(message).CopyTo(&first, 1);
  return first == 0;
}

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

// The secret, and one descriptor.
struct Letter {
  char secret[kDigits] = {};
  alignas(cmsghdr) char control[CMSG_SPACE(sizeof(int))] = {};
  iovec text{secret, sizeof secret};
  msghdr header{
      .msg_iov = &text, .msg_iovlen = 1, .msg_control = control, .msg_controllen = sizeof control};
};

bool SendFile(const Descriptor& socket, absl::string_view secret, int file) {
  Letter letter;
  secret.copy(letter.secret, kDigits);
  cmsghdr* rights = CMSG_FIRSTHDR(&letter.header);
  *rights = {CMSG_LEN(sizeof file), SOL_SOCKET, SCM_RIGHTS};
  std::memcpy(CMSG_DATA(rights), &file, sizeof file);
  return sendmsg(socket.get(), &letter.header, MSG_NOSIGNAL) == kDigits;
}

Descriptor ReceiveFile(const Descriptor& socket, absl::string_view secret) {
  Letter letter;
  // Padding would leave room for a second descriptor.
  letter.header.msg_controllen = CMSG_LEN(sizeof(int));
  if (recvmsg(socket.get(), &letter.header, MSG_CMSG_CLOEXEC) < 0) return {};
  const cmsghdr* rights = CMSG_FIRSTHDR(&letter.header);
  if (rights == nullptr || rights->cmsg_type != SCM_RIGHTS ||
      rights->cmsg_len != CMSG_LEN(sizeof(int))) {
    return {};
  }
  int number = -1;
  std::memcpy(&number, CMSG_DATA(rights), sizeof number);
  Descriptor file(number);
  return absl::string_view(letter.secret, kDigits) == secret ? std::move(file) : Descriptor();
}

}  // namespace

// It starts as zeros.
struct SharedMemory::Region {
  struct alignas(64) Direction {
    // The sender sets a slot's bit, and whoever lets go of the payload clears it.
    std::atomic<uint32_t> busy;
    // How many shared frames the receiver has handled, and at how many the sender wants the Bell.
    std::atomic<uint64_t> handled;
    std::atomic<uint64_t> ring_at;
  };

  std::atomic<bool> client_attached;
  // From the client, and from the server.
  Direction directions[2];
  alignas(4096) char slots[2][kSlots][kSlotBytes];
};

std::unique_ptr<SharedMemory> SharedMemory::Map(int file, bool is_server) {
  // A file that could shrink would let the peer crash this process.
  struct stat facts {};
  if (fcntl(file, F_GET_SEALS) != kSeals || fstat(file, &facts) != 0 ||
      facts.st_size != sizeof(Region)) {
    return nullptr;
  }
  void* memory = mmap(nullptr, sizeof(Region), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
  if (memory == MAP_FAILED) return nullptr;
  std::shared_ptr<Region> region(static_cast<Region*>(memory),
                                 [](Region* mapped) { munmap(mapped, sizeof(Region)); });
  if (!is_server) region->client_attached = true;
  return std::unique_ptr<SharedMemory>(new SharedMemory(std::move(region), is_server));
}

std::unique_ptr<SharedMemory> SharedMemory::Grant(absl::string_view offer) {
  if (offer.size() != 2 * kDigits || !std::all_of(offer.begin(), offer.end(), absl::ascii_isxdigit))
    return nullptr;
  // The limit on files holds for this one too, and passing it raises a signal.
  if (rlimit limit{}; getrlimit(RLIMIT_FSIZE, &limit) != 0 || limit.rlim_cur < sizeof(Region))
    return nullptr;
  const Descriptor socket = NewSocket();
  if (!AtOfferedName(connect, socket, offer) || !IsSameUser(socket)) return nullptr;
  const Descriptor file(memfd_create("gradwire", MFD_CLOEXEC | MFD_ALLOW_SEALING));
  if (ftruncate(file.get(), sizeof(Region)) != 0 || fcntl(file.get(), F_ADD_SEALS, kSeals) != 0)
    return nullptr;
  std::unique_ptr<SharedMemory> memory = Map(file.get(), true);
  return memory && SendFile(socket, offer.substr(kDigits), file.get()) ? std::move(memory)
                                                                       : nullptr;
}

std::optional<Payload> SharedMemory::Pack(const Frame& frame, bool may_wait) {
  const size_t bytes = frame.payload.size(), needed = SlotsFor(bytes);
  if (bytes < kMinSharedBytes || needed > kSlots || !region_->client_attached)
    return EncodeFrame(frame);
  Region::Direction& direction = region_->directions[out_];
  uint32_t free = 0;
  while (true) {
    const uint64_t handled = direction.handled;
    free = ~direction.busy;
    if (static_cast<size_t>(std::popcount(free)) >= needed) break;
    // What the peer has handled and still holds, it may hold until further frames have come.
    if (!may_wait || handled >= packed_) return EncodeFrame(frame);
    // Half way, so that one Bell makes room for several frames.
    const uint64_t ring_at = handled + (packed_ - handled + 1) / 2;
    direction.ring_at = ring_at;
    if (direction.handled < ring_at) return std::nullopt;
  }
  // The lowest, so that a stream with little traffic touches little memory.
  Ticket ticket{static_cast<uint32_t>(bytes), 0};
  for (PayloadReader reader(frame.payload); reader.remaining() > 0; free &= free - 1) {
    const int slot = std::countr_zero(free);
    reader.CopyTo(region_->slots[out_][slot], std::min(kSlotBytes, reader.remaining()));
    ticket.slots |= 1u << slot;
  }
  direction.busy |= ticket.slots;
  ++packed_;
  Payload message;
  message.AppendCopy(
      absl::StrCat(std::string(1, 0), AsBytes(absl::MakeSpan(&ticket, 1)), frame.header));
  return message;
}

absl::StatusOr<Frame> SharedMemory::Unpack(const Payload& message) {
  if (!BeginsWithZero(message)) return DecodeFrame(message);
  PayloadReader reader(message);
  reader.Skip(1);
  Ticket ticket{};
  if (reader.remaining() >= sizeof ticket) reader.CopyTo(&ticket, sizeof ticket);
  Region::Direction& direction = region_->directions[in_];
  if (ticket.bytes == 0 ||
      static_cast<size_t>(std::popcount(ticket.slots)) != SlotsFor(ticket.bytes) ||
      (direction.busy & ticket.slots) != ticket.slots) {
    return Invalid("malformed message: it names shared memory that was not filled");
  }
  const std::shared_ptr<const void> lease(
      &direction, [region = region_, slots = ticket.slots](Region::Direction* lender) {
        lender->busy &= ~slots;
      });
  GW_ASSIGN_OR_RETURN(Frame frame, DecodeFrame(reader.Take(reader.remaining())));
  frame.payload = {};
  for (uint32_t slots = ticket.slots; slots != 0; slots &= slots - 1) {
    const size_t size = std::min(kSlotBytes, ticket.bytes - frame.payload.size());
    frame.payload.Append({{region_->slots[in_][std::countr_zero(slots)], size}, lease});
  }
  ++unpacked_;
  return frame;
}

bool SharedMemory::Acknowledge() {
  Region::Direction& direction = region_->directions[in_];
  direction.handled = unpacked_;
  uint64_t ring_at = direction.ring_at;
  return ring_at != 0 && ring_at <= unpacked_ &&
         direction.ring_at.compare_exchange_strong(ring_at, 0);
}

Payload SharedMemory::Bell() {
  Payload message;
  message.AppendCopy(std::string(1, 0));
  return message;
}

bool SharedMemory::IsBell(const Payload& message) {
  return message.size() == 1 && BeginsWithZero(message);
}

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
    if (file.valid()) return SharedMemory::Map(file.get(), false);
  }
  return nullptr;
}

}  // namespace gradwire
