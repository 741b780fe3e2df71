#include "pserver/storage/scratch_file.h"

#include <fcntl.h>
#include <linux/aio_abi.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <vector>

#include "common/base/mutex.h"

namespace gradwire {
namespace {

// The most requests that one call has with the kernel at a time.
constexpr size_t kQueueDepth = 256;

// The kernel's queues for asynchronous I/O. They are kept for the life of the process, since
// destroying one takes tens of milliseconds.
class Queues {
 public:
  static Queues& Get() {
    static auto* const queues = new Queues;
    return *queues;
  }

  // Returns 0 and sets errno if the kernel has none.
  aio_context_t Take() {
    MutexLock lock(mutex_);
    aio_context_t queue = 0;
    // A forked child does not inherit them.
    if (std::exchange(owner_, getpid()) != getpid()) idle_.clear();
    if (idle_.empty()) return syscall(SYS_io_setup, kQueueDepth, &queue) == 0 ? queue : 0;
    queue = idle_.back();
    idle_.pop_back();
    return queue;
  }

  void GiveBack(aio_context_t queue) {
    MutexLock lock(mutex_);
    idle_.push_back(queue);
  }

 private:
  Mutex mutex_;
  pid_t owner_ ABSL_GUARDED_BY(mutex_) = 0;
  std::vector<aio_context_t> idle_ ABSL_GUARDED_BY(mutex_);
};

// Submits the requests, and waits for all that were accepted. Returns an errno, or 0.
int RunRequests(aio_context_t queue, absl::Span<iocb*> requests, int short_transfer) {
  int error = 0;
  size_t submitted = 0;
  while (submitted < requests.size() && error == 0) {
    const int64_t count =
        syscall(SYS_io_submit, queue, requests.size() - submitted, &requests[submitted]);
    count < 0 ? void(error = errno) : void(submitted += count);
  }
  io_event events[kQueueDepth];
  while (submitted > 0) {
    const int64_t count = syscall(SYS_io_getevents, queue, submitted, submitted, events, nullptr);
    GW_CHECK(count >= 0 || errno == EINTR);
    for (int64_t i = 0; i < count; ++i, --submitted) {
      if (events[i].res != int64_t(events[i].data))
        error = events[i].res < 0 ? -events[i].res : short_transfer;
    }
  }
  return error;
}

}  // namespace

absl::StatusOr<std::shared_ptr<const ScratchFile>> ScratchFile::Create(const std::string& folder) {
  std::shared_ptr<ScratchFile> file(new ScratchFile(folder));
  std::string path = folder + "/rows-XXXXXX";
  if (const absl::Status made = MakeFolderOf(path); !made.ok()) return file->Error(made.message());
  file->file_ = Descriptor(mkostemp(path.data(), O_CLOEXEC));
  if (!file->file_.valid()) return file->Error(SystemError("cannot create a file").message());
  unlink(path.c_str());
  // A file system that refuses this works too, through the page cache.
  fcntl(file->file_.get(), F_SETFL, O_DIRECT);
  return file;
}

absl::Status ScratchFile::Read(absl::Span<const Extent> extents) const {
  return Transfer(extents, false);
}

absl::Status ScratchFile::Write(absl::Span<const Extent> extents) const {
  return Transfer(extents, true);
}

absl::Status ScratchFile::Error(absl::string_view cause) const {
  return Exhausted("--table_dir=", folder_, ": ", cause);
}

absl::Status ScratchFile::Transfer(absl::Span<const Extent> extents, bool writes) const {
  const aio_context_t queue = Queues::Get().Take();
  if (queue == 0) return Error(SystemError("cannot begin asynchronous I/O").message());
  int error = 0;
  for (size_t first = 0; first < extents.size() && error == 0; first += kQueueDepth) {
    const absl::Span<const Extent> some = extents.subspan(first, kQueueDepth);
    iocb requests[kQueueDepth];
    iocb* pointers[kQueueDepth];
    for (size_t i = 0; i < some.size(); ++i) {
      requests[i] = {.aio_data = some[i].size,
                     .aio_lio_opcode = uint16_t(writes ? IOCB_CMD_PWRITE : IOCB_CMD_PREAD),
                     .aio_fildes = uint32_t(file_.get()),
                     .aio_buf = reinterpret_cast<uintptr_t>(some[i].data),
                     .aio_nbytes = some[i].size,
                     .aio_offset = int64_t(some[i].offset)};
      pointers[i] = &requests[i];
    }
    error = RunRequests(queue, {pointers, some.size()}, writes ? ENOSPC : EIO);
  }
  Queues::Get().GiveBack(queue);
  if (error == 0) return absl::OkStatus();
  errno = error;
  return Error(SystemError(writes ? "cannot write rows" : "cannot read rows").message());
}

}  // namespace gradwire
