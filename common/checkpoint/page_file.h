// The files of a checkpoint, which are runs of checksummed pages. docs/failures.md has the format.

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
  // Appends a line of text, which must come before any page. Its Fingerprint seeds the checksums.
  absl::Status AppendLine(absl::string_view line);
  // Returns the file's entry for a manifest, with its index.
  absl::StatusOr<v1::CheckpointFile> Close();

  // Appends all that the source gives, and closes the file.
  absl::StatusOr<v1::CheckpointFile> WriteAll(const PageSource& pages);

 private:
  absl::Status Write(absl::string_view bytes);
  void AddToIndex(const v1::StatePage& page, size_t record_bytes);

  Disk& disk_;
  const std::string folder_;
  const std::string draft_;
  std::unique_ptr<Disk::File> file_;
  v1::CheckpointFile summary_;
};

// Every error is DATA_LOSS, and names the file.
class PageReader {
 public:
  // The bytes are those of the file from `offset` on. `checksum` is that of the record before, or
  // 0.
  PageReader(MappedFile rest, std::string path, size_t offset = 0, uint64_t checksum = 0);

  // The payload shares the file's memory.
  absl::StatusOr<std::optional<Page>> Next();
  // The checksum of the last record that was read.
  uint64_t checksum() const { return checksum_; }

 private:
  MappedFile rest_;
  std::string path_;
  size_t offset_;
  uint64_t checksum_;
};

// Says whether an extent of a file is worth reading.
using ExtentFilter = std::function<bool(const v1::Extent&)>;

// The pages of the extents that are `wanted`, checked against `expected`. The file's path is
// `prefix` and then its name. A file with no index is read whole. It is opened at once if any of it
// is wanted, so that it may be removed before it is read.
PageSource ReadPages(Disk& disk, const std::string& prefix, const v1::CheckpointFile& expected,
                     const ExtentFilter& wanted = nullptr);

}  // namespace gradwire
