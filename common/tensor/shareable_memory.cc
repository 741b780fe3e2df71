#include "common/tensor/shareable_memory.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

#include <atomic>
#include <fstream>
#include <map>

#include "common/base/machine.h"
#include "common/base/mutex.h"

namespace gradwire {
namespace {

constexpr int kSizeSeals = F_SEAL_SHRINK | F_SEAL_GROW;
// This is MADV_COLLAPSE, which the C library's headers lack before version 2.37.
constexpr int kCollapse = 25;

// Maps the file at a multiple of the huge page size, as its huge pages need. Only tensors get
// those: a job has many rings, and touches little of each. Returns null on failure.
char* MapAligned(int file, size_t bytes, int protection, MemoryFile::Peers peers) {
  const size_t page = sysconf(_SC_PAGESIZE), rounded = (bytes + page - 1) / page * page;
  size_t room = rounded + kHugePage;
  void* const reserved = mmap(nullptr, room, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (reserved == MAP_FAILED) return nullptr;
  void* aligned = reserved;
  std::align(kHugePage, rounded, aligned, room);
  char* const start = static_cast<char*>(aligned);
  if (mmap(start, rounded, protection, MAP_SHARED | MAP_FIXED, file, 0) == MAP_FAILED) {
    munmap(reserved, rounded + kHugePage);
    return nullptr;
  }
  munmap(reserved, start - static_cast<char*>(reserved));
  munmap(start + rounded, room - rounded);
  madvise(start, rounded, peers == MemoryFile::Peers::kOnlyRead ? MADV_HUGEPAGE : MADV_NOHUGEPAGE);
  return start;
}

// The files of AllocateShareable that are in use, by the address of their end.
struct Registry {
  Mutex mutex;
  std::map<const char*, std::shared_ptr<const MemoryFile>> files ABSL_GUARDED_BY(mutex);
};

Registry& TheRegistry() {
  static auto* const registry = new Registry;
  return *registry;
}

uint64_t NextFileId() {
  static std::atomic<uint64_t> last = 0;
  return ++last;
}

}  // namespace

MemoryFile::MemoryFile(absl::Span<char> bytes) : bytes_(bytes), id_(NextFileId()) {}

MemoryFile::~MemoryFile() { munmap(bytes_.data(), bytes_.size()); }

std::shared_ptr<MemoryFile> MemoryFile::Create(size_t bytes, Peers peers) {
  // The limit on the size of files holds for this one too, and passing it raises a signal.
  if (rlimit limit{}; getrlimit(RLIMIT_FSIZE, &limit) != 0 || limit.rlim_cur < bytes)
    return nullptr;
  const bool read_only = peers == Peers::kOnlyRead;
  Descriptor file(memfd_create(read_only ? "gradwire-tensors" : "gradwire-rings",
                               MFD_CLOEXEC | MFD_ALLOW_SEALING));
  if (ftruncate(file.get(), bytes) != 0) return nullptr;
  char* const start = MapAligned(file.get(), bytes, PROT_READ | PROT_WRITE, peers);
  if (start == nullptr) return nullptr;
  std::shared_ptr<MemoryFile> memory(new MemoryFile({start, bytes}));
  const int seals = kSizeSeals | F_SEAL_SEAL | (read_only ? F_SEAL_FUTURE_WRITE : 0);
  if (fcntl(file.get(), F_ADD_SEALS, seals) != 0) return nullptr;
  memory->file_ = std::move(file);
  return memory;
}

std::shared_ptr<MemoryFile> MemoryFile::Map(const Descriptor& file, Peers peers) {
  const int seals = fcntl(file.get(), F_GET_SEALS);
  struct stat facts {};
  if (seals < 0 || (seals & kSizeSeals) != kSizeSeals || fstat(file.get(), &facts) != 0)
    return nullptr;
  const size_t bytes = facts.st_size;
  char* const start = MapAligned(file.get(), bytes,
                                 PROT_READ | (peers == Peers::kMayWrite ? PROT_WRITE : 0), peers);
  if (start == nullptr) return nullptr;
  // A forked child, such as a DataLoader's worker, would keep a dead peer's tensors in memory.
  if (peers == Peers::kOnlyRead) madvise(start, bytes, MADV_DONTFORK);
  return std::shared_ptr<MemoryFile>(new MemoryFile({start, bytes}));
}

absl::StatusOr<Floats> AllocateShareable(size_t count) {
  const size_t bytes = AlignedCount(count) * sizeof(float);
  const std::shared_ptr<const MemoryFile> file =
      bytes > UsableMemoryBytes() ? nullptr
                                  : MemoryFile::Create(bytes, MemoryFile::Peers::kOnlyRead);
  if (!file) return AllocateHost(count);
  const char* const end = file->bytes().end();
  Registry& registry = TheRegistry();
  MutexLock lock(registry.mutex);
  registry.files[end] = file;
  return Floats(reinterpret_cast<float*>(file->bytes().data()), [&registry, end](float*) {
    MutexLock unregistering(registry.mutex);
    registry.files.erase(end);
  });
}

std::shared_ptr<const MemoryFile> FindShareable(absl::string_view bytes) {
  Registry& registry = TheRegistry();
  MutexLock lock(registry.mutex);
  const auto found = registry.files.lower_bound(bytes.data() + bytes.size());
  if (found == registry.files.end() || std::less()(bytes.data(), found->second->bytes().data()))
    return nullptr;
  return found->second;
}

void CommitHugePages(absl::Span<float> values) {
  char* const begin = reinterpret_cast<char*>(values.data());
  const size_t bytes = values.size() * sizeof(float);
  const std::shared_ptr<const MemoryFile> file = FindShareable({begin, bytes});
  if (!file) return;
  const absl::Span<char> all = file->bytes();
  const size_t first = begin - all.data();
  for (size_t page = (first + kHugePage - 1) / kHugePage * kHugePage;
       page < first + bytes && page + kHugePage <= all.size(); page += kHugePage) {
    // The kernel collapses only a range in which some page exists.
    all[page] = 0;
    if (madvise(&all[page], kHugePage, kCollapse) != 0) return;
  }
}

uint64_t OwnResidentBytes() {
  uint64_t bytes = 0;
  std::ifstream status("/proc/self/status");
  for (std::string word; status >> word;) {
    if (uint64_t kib = 0; (word == "RssAnon:" || word == "RssFile:") && status >> kib)
      bytes += kib << 10;
  }
  Registry& registry = TheRegistry();
  MutexLock lock(registry.mutex);
  for (const auto& [end, file] : registry.files) {
    if (struct stat facts{}; fstat(file->descriptor().get(), &facts) == 0)
      bytes += facts.st_blocks * S_BLKSIZE;
  }
  return bytes;
}

}  // namespace gradwire
