// The files of a checkpoint, which are runs of checksummed pages.

#pragma once

#include "common/base/disk.h"
#include "common/plan/page.h"
#include "proto/checkpoint.pb.h"

namespace gradwire {

// The file appears under its name only when it is whole and durable.
class PageWriter {
 public:
  // `writer` tells this process from any other that may write the same file.
  PageWriter(Disk& disk, std::string folder, std::string name, uint64_t writer);
  PageWriter(const PageWriter&) = delete;
  ~PageWriter();

  absl::Status Append(const Page& page);
  // One with no checksum, which must come first.
  absl::Status AppendLine(absl::string_view line);
  absl::StatusOr<v1::CheckpointFile> Close();

  // All that the source gives, and then Close.
  absl::StatusOr<v1::CheckpointFile> WriteAll(const PageSource& pages);

 private:
  absl::Status Write(absl::string_view bytes);

  Disk& disk_;
  const std::string folder_;
  const std::string draft_;
  std::unique_ptr<Disk::File> file_;
  v1::CheckpointFile summary_;
};

// Every error is DATA_LOSS, and names the file.
class PageReader {
 public:
  // From `offset` on.
  PageReader(MappedFile file, std::string path, size_t offset = 0);

  // The payload shares the file's memory.
  absl::StatusOr<std::optional<Page>> Next();
  // Once it has given nothing.
  uint64_t checksum() const { return checksum_; }

 private:
  MappedFile file_;
  std::string path_;
  size_t offset_;
  uint64_t checksum_ = 0;
};

// Opens the file when it is first called, and checks it against `expected`.
PageSource ReadPages(Disk& disk, const std::string& folder, const v1::CheckpointFile& expected);

}  // namespace gradwire
