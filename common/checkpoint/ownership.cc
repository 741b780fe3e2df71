#include "common/checkpoint/ownership.h"

#include <sys/utsname.h>

#include "common/base/fingerprint.h"
#include "common/base/machine.h"
#include "common/checkpoint/folder.h"
#include "common/transport/endpoint.h"

namespace gradwire {
namespace {

constexpr char kFlag[] = "--checkpoint_dir";

// No two running jobs have the same first pserver, though two hosts have the same loopback
// addresses. The other pservers do not count, since a resize changes them.
uint64_t OwnerOf(const std::vector<std::string>& endpoints) {
  if (endpoints.empty()) return RandomId();
  utsname system{};
  if (AllLoopback(endpoints)) uname(&system);
  return Fingerprint(endpoints[0], Fingerprint(system.nodename));
}

}  // namespace

absl::StatusOr<FolderLock> OpenCheckpointFolder(const std::string& folder) {
  GW_RETURN_IF_ERROR(Annotate(CheckpointFolder(RealDisk(), folder).Published().status(), kFlag));
  absl::StatusOr<FolderLock> lock = FolderLock::Open(folder, ".checkpoints.lock");
  GW_RETURN_IF_ERROR(Annotate(lock.status(), kFlag));
  return lock;
}

absl::StatusOr<FolderLock> ClaimCheckpointFolder(const std::string& folder,
                                                 const std::vector<std::string>& endpoints) {
  GW_ASSIGN_OR_RETURN(FolderLock lock, OpenCheckpointFolder(folder));
  GW_RETURN_IF_ERROR(Annotate(lock.Claim(OwnerOf(endpoints)), kFlag));
  GW_RETURN_IF_ERROR(
      Annotate(CheckpointFolder(RealDisk(), folder).CheckWritable(RandomId()), kFlag));
  return lock;
}

absl::StatusOr<FolderLock> InheritCheckpointFolder(const std::string& folder,
                                                   const std::vector<std::string>& endpoints) {
  GW_ASSIGN_OR_RETURN(FolderLock lock, OpenCheckpointFolder(folder));
  lock.Share(OwnerOf(endpoints));
  return lock;
}

}  // namespace gradwire
