#include "tools/launch/run_folder.h"

#include <cstdlib>
#include <filesystem>

#include "common/base/machine.h"
#include "common/base/outcome.h"

namespace gradwire {

namespace fs = std::filesystem;

RunFolder::~RunFolder() {
  std::error_code ignored;
  if (temporary_) fs::remove_all(path_, ignored);
}

absl::Status RunFolder::Create(Keeper& keeper, const std::string& named) {
  std::error_code error;
  if (!named.empty()) {
    fs::create_directories(named, error);
    if (!error) path_ = fs::canonical(named, error);
    if (error) return Invalid("--run_dir: cannot make ", named, ": ", error.message());
    absl::StatusOr<FolderLock> lock = FolderLock::Open(named, ".run.lock");
    GW_RETURN_IF_ERROR(Annotate(lock.ok() ? lock->Claim(RandomId()) : lock.status(), "--run_dir"));
    keeper.Hold(*std::move(lock));
    return absl::OkStatus();
  }
  const fs::path parent = fs::temp_directory_path(error);
  path_ = fs::absolute((error ? "/tmp" : parent) / "gradwire-XXXXXX", error);
  if (mkdtemp(path_.data()) == nullptr) return SystemError("cannot make " + path_);
  temporary_ = true;
  return absl::OkStatus();
}

void RunFolder::KeepIfChildFailed(const absl::Status& launched) {
  if (OutcomeOf(launched) == Outcome::kChildFailed) temporary_ = false;
}

}  // namespace gradwire
