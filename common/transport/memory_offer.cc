#include "common/transport/memory_offer.h"

#include <algorithm>

#include "absl/strings/ascii.h"
#include "common/base/fingerprint.h"
#include "common/base/machine.h"
#include "common/transport/unix_sockets.h"

namespace gradwire {
namespace {

// An offer's text is the socket's name and then the secret, each this many hex digits.
constexpr size_t kDigits = 32;
constexpr auto kPeers = MemoryFile::Peers::kMayWrite;

std::string NameOf(absl::string_view offer) {
  return absl::StrCat("gradwire-", offer.substr(0, kDigits));
}

}  // namespace

std::optional<MemoryOffer> MemoryOffer::Make() {
  MemoryOffer offer;
  while (offer.text_.size() < 2 * kDigits) offer.text_ += ToHex(RandomId());
  offer.listener_ = ListenAtName(NameOf(offer.text_));
  if (!offer.listener_.valid()) return std::nullopt;
  return offer;
}

std::unique_ptr<MemoryPipe> MemoryOffer::Collect() const {
  // Anyone on the host can see the name, but only the server has heard the secret.
  for (int caller = 0; caller < 8; ++caller) {
    std::optional<Descriptor> socket = AcceptCaller(listener_);
    if (!socket) break;
    const std::optional<Packet> packet = ReceivePacket(socket->get());
    if (!packet || packet->text != text_.substr(kDigits)) continue;
    std::shared_ptr<MemoryFile> memory = MemoryFile::Map(packet->file, kPeers);
    if (!memory || memory->bytes().size() != sizeof(MemoryPipe::Layout)) break;
    return std::make_unique<MemoryPipe>(*std::move(socket), std::move(memory), false);
  }
  return nullptr;
}

std::unique_ptr<MemoryPipe> GrantMemory(absl::string_view offer) {
  if (offer.size() != 2 * kDigits || !std::all_of(offer.begin(), offer.end(), absl::ascii_isxdigit))
    return nullptr;
  Descriptor socket = ConnectToName(NameOf(offer));
  if (!socket.valid()) return nullptr;
  std::shared_ptr<MemoryFile> memory = MemoryFile::Create(sizeof(MemoryPipe::Layout), kPeers);
  if (!memory || !SendPacket(socket.get(), offer.substr(kDigits), &memory->descriptor()))
    return nullptr;
  memory->CloseDescriptor();
  return std::make_unique<MemoryPipe>(std::move(socket), std::move(memory), true);
}

}  // namespace gradwire
