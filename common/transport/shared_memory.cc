#include "common/transport/shared_memory.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <bit>

#include "common/base/fingerprint.h"

namespace gradwire {
namespace {

constexpr size_t kSlots = 32, kSlotBytes = 256 << 10;
constexpr int kSeals = F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL;

// A packed frame's header is the marker, a Placement, and then the original header. A wake-up's
// header is the marker alone.
constexpr absl::string_view kMarker("\0", 1);

struct Placement {
  uint32_t bytes;
  // The payload fills the slots of this mask, from the lowest up.
  uint32_t slots;
};

constexpr size_t kPrefixBytes = kMarker.size() + sizeof(Placement);

size_t SlotsFor(size_t bytes) { return (bytes + kSlotBytes - 1) / kSlotBytes; }

}  // namespace

// A new file holds zeros, which is the state in which a Region begins.
struct SharedMemory::Region {
  struct alignas(64) Direction {
    // The sender sets a slot's bit, and whoever lets go of the payload clears it.
    std::atomic<uint32_t> busy;
    // The receiver counts the packed frames that it has handled.
    std::atomic<uint64_t> handled;
    // The sender wants a wake-up once `handled` has reached this, unless it is 0.
    std::atomic<uint64_t> wake_at;
  };

  std::atomic<bool> client_attached;
  // The client sends in direction 0, and the server in direction 1.
  Direction directions[2];
  alignas(4096) char slots[2][kSlots][kSlotBytes];
};

Descriptor SharedMemory::NewFile() {
  // The limit on the size of files holds for this one too, and passing it raises a signal.
  if (rlimit limit{}; getrlimit(RLIMIT_FSIZE, &limit) != 0 || limit.rlim_cur < sizeof(Region))
    return {};
  Descriptor file(memfd_create("gradwire", MFD_CLOEXEC | MFD_ALLOW_SEALING));
  if (ftruncate(file.get(), sizeof(Region)) != 0 || fcntl(file.get(), F_ADD_SEALS, kSeals) != 0)
    return {};
  return file;
}

std::unique_ptr<SharedMemory> SharedMemory::Map(const Descriptor& file, bool is_server) {
  // A file that could shrink would let the peer crash this process.
  struct stat facts {};
  if (fcntl(file.get(), F_GET_SEALS) != kSeals || fstat(file.get(), &facts) != 0 ||
      facts.st_size != sizeof(Region)) {
    return nullptr;
  }
  void* memory = mmap(nullptr, sizeof(Region), PROT_READ | PROT_WRITE, MAP_SHARED, file.get(), 0);
  if (memory == MAP_FAILED) return nullptr;
  std::shared_ptr<Region> region(static_cast<Region*>(memory),
                                 [](Region* mapped) { munmap(mapped, sizeof(Region)); });
  if (!is_server) region->client_attached = true;
  return std::unique_ptr<SharedMemory>(new SharedMemory(std::move(region), is_server));
}

std::optional<Frame> SharedMemory::Pack(const Frame& frame, bool may_wait) {
  const size_t bytes = frame.payload.size(), needed = SlotsFor(bytes);
  if (bytes < kMinSharedBytes || needed > kSlots || !region_->client_attached ||
      kPrefixBytes + frame.header.size() > kMaxHeaderBytes) {
    return frame;
  }
  Region::Direction& direction = region_->directions[out_];
  uint32_t free = 0;
  while (true) {
    const uint64_t handled = direction.handled;
    free = ~direction.busy;
    if (static_cast<size_t>(std::popcount(free)) >= needed) break;
    // A peer that has handled every frame may hold their slots until further frames have come.
    if (!may_wait || handled >= packed_) return frame;
    // Waiting for half of the frames lets one wake-up make room for several.
    const uint64_t wake_at = handled + (packed_ - handled + 1) / 2;
    direction.wake_at = wake_at;
    if (direction.handled < wake_at) return std::nullopt;
  }
  // The lowest slots go first, so that a stream with little traffic touches little memory.
  Placement placement{static_cast<uint32_t>(bytes), 0};
  for (PayloadReader reader(frame.payload); reader.remaining() > 0; free &= free - 1) {
    const int slot = std::countr_zero(free);
    reader.CopyTo(region_->slots[out_][slot], std::min(kSlotBytes, reader.remaining()));
    placement.slots |= 1u << slot;
  }
  direction.busy |= placement.slots;
  ++packed_;
  return Frame{absl::StrCat(kMarker, AsBytes(absl::MakeSpan(&placement, 1)), frame.header)};
}

absl::StatusOr<Frame> SharedMemory::Unpack(Frame frame) {
  if (!frame.header.starts_with(kMarker[0])) return frame;
  Placement placement{};
  if (frame.header.size() >= kPrefixBytes)
    frame.header.copy(reinterpret_cast<char*>(&placement), sizeof placement, kMarker.size());
  Region::Direction& direction = region_->directions[in_];
  if (placement.bytes == 0 ||
      static_cast<size_t>(std::popcount(placement.slots)) != SlotsFor(placement.bytes) ||
      (direction.busy & placement.slots) != placement.slots) {
    return Invalid("malformed message: it names shared memory that was not filled");
  }
  const std::shared_ptr<const void> lease(
      &direction, [region = region_, slots = placement.slots](Region::Direction* lender) {
        lender->busy &= ~slots;
      });
  frame.header.erase(0, kPrefixBytes);
  frame.payload = {};
  for (uint32_t slots = placement.slots; slots != 0; slots &= slots - 1) {
    const size_t size = std::min(kSlotBytes, placement.bytes - frame.payload.size());
    frame.payload.Append({{region_->slots[in_][std::countr_zero(slots)], size}, lease});
  }
  ++unpacked_;
  return frame;
}

bool SharedMemory::Acknowledge() {
  Region::Direction& direction = region_->directions[in_];
  direction.handled = unpacked_;
  uint64_t wake_at = direction.wake_at;
  return wake_at != 0 && wake_at <= unpacked_ &&
         direction.wake_at.compare_exchange_strong(wake_at, 0);
}

Frame SharedMemory::WakeUp() { return {std::string(kMarker)}; }

bool SharedMemory::IsWakeUp(const Frame& frame) { return frame.header == kMarker; }

}  // namespace gradwire
