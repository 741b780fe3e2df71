#pragma once

#include <map>

#include "common/base/disk.h"
#include "tests/simulation/network.h"

namespace gradwire::simulation {

// A file system that a job's processes share, and that keeps only what has been synced.
struct Volume {
  struct File {
    std::string bytes;
    size_t synced = 0;
    // Its name has been synced.
    bool listed = false;
    const void* writer = nullptr;
  };

  // Some of what this process has not synced, or with null, of what anyone has not.
  void Lose(Timeline& timeline, const void* writer);
  void Erase(const std::string& path);

  std::map<std::string, std::shared_ptr<File>> files;
  // Whether each one's name has been synced.
  std::map<std::string, bool> folders;
};

// One process's view of it.
class FakeDisk : public Disk {
 public:
  explicit FakeDisk(Volume& volume) : volume_(volume) {}

  // After this many more changes, it calls `die` and changes nothing further.
  void DieAfter(int changes, std::function<void()> die) {
    fuse_ = changes;
    die_ = std::move(die);
  }

  absl::StatusOr<std::unique_ptr<File>> Create(const std::string& path) override;
  absl::StatusOr<MappedFile> Read(const std::string& path) override;
  absl::StatusOr<bool> Exists(const std::string& path) override {
    return volume_.files.contains(path);
  }
  absl::StatusOr<std::vector<std::string>> List(const std::string& folder) override;
  absl::Status Rename(const std::string& from, const std::string& to) override;
  absl::StatusOr<bool> Link(const std::string& from, const std::string& to) override;
  void Remove(const std::string& path) override;
  void SyncFolder(const std::string& folder) override;

 private:
  class OpenFile;
  absl::Status Change();

  Volume& volume_;
  int fuse_ = -1;
  std::function<void()> die_;
};

}  // namespace gradwire::simulation
