#include "tests/simulation/fake_disk.h"

#include "absl/strings/match.h"

namespace gradwire::simulation {
namespace {

std::string FolderOf(const std::string& path) { return path.substr(0, path.rfind('/')); }

}  // namespace

void Volume::Erase(const std::string& path) {
  const auto within = [&](const auto& entry) {
    return entry.first == path || absl::StartsWith(entry.first, path + "/");
  };
  std::erase_if(files, within);
  std::erase_if(folders, within);
}

void Volume::Lose(Timeline& timeline, const void* writer) {
  std::vector<std::string> lost;
  for (const auto& [path, file] : files) {
    if (writer != nullptr && file->writer != writer) continue;
    file->bytes.resize(file->synced + timeline.Below(file->bytes.size() - file->synced + 1));
    if (!file->listed && timeline.Chance(0.5)) lost.push_back(path);
  }
  for (const auto& [path, listed] : folders) {
    if (writer == nullptr && !listed && timeline.Chance(0.5)) lost.push_back(path);
  }
  for (const std::string& path : lost) Erase(path);
}

class FakeDisk::OpenFile : public File {
 public:
  OpenFile(FakeDisk& disk, std::shared_ptr<Volume::File> file)
      : disk_(disk), file_(std::move(file)) {}

  absl::Status Append(absl::string_view bytes) override {
    absl::StrAppend(&file_->bytes, bytes);
    return absl::OkStatus();
  }

  absl::Status Sync() override {
    GW_RETURN_IF_ERROR(disk_.Change());
    file_->synced = file_->bytes.size();
    return absl::OkStatus();
  }

 private:
  FakeDisk& disk_;
  const std::shared_ptr<Volume::File> file_;
};

absl::Status FakeDisk::Change() {
  if (fuse_ != 0) {
    fuse_ -= fuse_ > 0;
    return absl::OkStatus();
  }
  if (die_) std::exchange(die_, nullptr)();
  return absl::UnavailableError("the process has died");
}

absl::StatusOr<std::unique_ptr<Disk::File>> FakeDisk::Create(const std::string& path) {
  GW_RETURN_IF_ERROR(Change());
  // The job's own folder is there from the start.
  if (const std::string folder = FolderOf(path); folder != FolderOf(folder))
    volume_.folders.emplace(folder, false);
  const auto file = volume_.files[path] =
      std::make_shared<Volume::File>(Volume::File{.writer = this});
  return std::unique_ptr<File>(new OpenFile(*this, file));
}

absl::StatusOr<MappedFile> FakeDisk::Read(const std::string& path) {
  if (!volume_.files.contains(path)) return absl::NotFoundError(path);
  const auto copy = std::make_shared<const std::string>(volume_.files[path]->bytes);
  return MappedFile{*copy, copy};
}

absl::StatusOr<std::vector<std::string>> FakeDisk::List(const std::string& folder) {
  std::vector<std::string> names;
  const auto add = [&](const auto& entries) {
    for (const auto& [path, entry] : entries) {
      if (FolderOf(path) == folder) names.push_back(path.substr(folder.size() + 1));
    }
  };
  add(volume_.files);
  add(volume_.folders);
  return names;
}

absl::Status FakeDisk::Rename(const std::string& from, const std::string& to) {
  GW_RETURN_IF_ERROR(Change());
  const auto entry = volume_.files.extract(from);
  if (!entry) return absl::NotFoundError(from);
  // A crash leaves one of the two under that name.
  entry.mapped()->listed = volume_.files.contains(to) && volume_.files[to]->listed;
  volume_.files[to] = entry.mapped();
  return absl::OkStatus();
}

absl::StatusOr<bool> FakeDisk::Link(const std::string& from, const std::string& to) {
  GW_RETURN_IF_ERROR(Change());
  if (!volume_.files.contains(from) || !volume_.folders.contains(FolderOf(to)))
    return absl::NotFoundError(from);
  const Volume::File& file = *volume_.files[from];
  volume_.files.emplace(
      to, std::make_shared<Volume::File>(Volume::File{file.bytes, file.synced, false, this}));
  return true;
}

void FakeDisk::Remove(const std::string& path) {
  if (Change().ok()) volume_.Erase(path);
}

void FakeDisk::SyncFolder(const std::string& folder) {
  if (!Change().ok()) return;
  for (const auto& [path, file] : volume_.files) file->listed |= FolderOf(path) == folder;
  for (auto& [path, listed] : volume_.folders) listed |= FolderOf(path) == folder;
}

}  // namespace gradwire::simulation
