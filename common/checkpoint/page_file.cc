#include "common/checkpoint/page_file.h"

#include <cstring>

#include "common/base/fingerprint.h"
#include "common/base/report.h"

namespace gradwire {
namespace {

// What each record begins with.
struct Prefix {
  uint32_t header_bytes = 0;
  uint32_t payload_bytes = 0;
  uint64_t checksum = 0;
};

template <typename... Parts>
absl::Status Damaged(const Parts&... parts) {
  return absl::DataLossError(absl::StrCat(parts...));
}

absl::StatusOr<PageReader> Open(Disk& disk, const std::string& folder,
                                const v1::CheckpointFile& expected) {
  const std::string path = folder + "/" + Printable(expected.name());
  // What cannot be read now may be whole, and is no reason to go back to an older checkpoint.
  GW_ASSIGN_OR_RETURN(const bool exists,
                      expected.name().find('/') != std::string::npos ? false : disk.Exists(path));
  if (!exists) return Damaged(path, " is missing");
  GW_ASSIGN_OR_RETURN(MappedFile file, disk.Read(path));
  if (file.bytes.size() == expected.bytes()) return PageReader(std::move(file), path);
  return Damaged(path, " has ", file.bytes.size(), " bytes and not ", expected.bytes());
}

}  // namespace

PageWriter::PageWriter(Disk& disk, std::string folder, std::string name, uint64_t writer)
    : disk_(disk),
      folder_(std::move(folder)),
      draft_(absl::StrCat(folder_, "/", name, ".", ToHex(writer), ".part")) {
  summary_.set_name(std::move(name));
}

PageWriter::~PageWriter() {
  if (file_) disk_.Remove(draft_);
}

absl::Status PageWriter::Write(absl::string_view bytes) {
  if (!file_) {
    GW_ASSIGN_OR_RETURN(file_, disk_.Create(draft_));
  }
  summary_.set_bytes(summary_.bytes() + bytes.size());
  return file_->Append(bytes);
}

absl::Status PageWriter::AppendLine(absl::string_view line) {
  return Write(absl::StrCat(line, "\n"));
}

absl::Status PageWriter::Append(const Page& page) {
  std::string joined;
  absl::string_view payload;
  if (page.payload.chunks().size() == 1) {
    payload = page.payload.chunks()[0].bytes;
  } else {
    for (const Payload::Chunk& chunk : page.payload.chunks()) absl::StrAppend(&joined, chunk.bytes);
    payload = joined;
  }
  if (payload.size() > UINT32_MAX)
    return Exhausted("a page of ", summary_.name(), " is larger than 4 GB");
  const std::string header = page.header.SerializeAsString();
  summary_.set_checksum(Fingerprint(payload, Fingerprint(header, summary_.checksum())));
  const Prefix prefix{uint32_t(header.size()), uint32_t(payload.size()), summary_.checksum()};
  GW_RETURN_IF_ERROR(Write(absl::StrCat(AsBytes(absl::MakeSpan(&prefix, 1)), header)));
  return Write(payload);
}

absl::StatusOr<v1::CheckpointFile> PageWriter::Close() {
  GW_RETURN_IF_ERROR(Write(""));
  GW_RETURN_IF_ERROR(file_->Sync());
  GW_RETURN_IF_ERROR(disk_.Rename(draft_, folder_ + "/" + summary_.name()));
  file_.reset();
  disk_.SyncFolder(folder_);
  return summary_;
}

absl::StatusOr<v1::CheckpointFile> PageWriter::WriteAll(const PageSource& pages) {
  while (true) {
    GW_ASSIGN_OR_RETURN(const std::optional<Page> page, pages());
    if (!page) return Close();
    GW_RETURN_IF_ERROR(Append(*page));
  }
}

PageReader::PageReader(MappedFile file, std::string path, size_t offset)
    : file_(std::move(file)), path_(std::move(path)), offset_(offset) {}

absl::StatusOr<std::optional<Page>> PageReader::Next() {
  const absl::string_view rest = file_.bytes.substr(offset_);
  if (rest.empty()) return std::nullopt;
  Prefix prefix;
  if (rest.size() >= sizeof prefix) std::memcpy(&prefix, rest.data(), sizeof prefix);
  const size_t size = sizeof prefix + prefix.header_bytes + prefix.payload_bytes;
  if (size > rest.size()) return Damaged(path_, " ends inside the record at byte ", offset_);
  const absl::string_view header = rest.substr(sizeof prefix, prefix.header_bytes);
  const absl::string_view payload = rest.substr(size - prefix.payload_bytes, prefix.payload_bytes);
  checksum_ = Fingerprint(payload, Fingerprint(header, checksum_));
  Page page;
  if (checksum_ != prefix.checksum || !page.header.ParseFromArray(header.data(), header.size())) {
    return Damaged(path_, " fails its checksum in the record at byte ", offset_);
  }
  page.payload.Append({payload, file_.owner});
  offset_ += size;
  return page;
}

PageSource ReadPages(Disk& disk, const std::string& folder, const v1::CheckpointFile& expected) {
  return [&disk, folder, expected,
          reader = std::optional<PageReader>()]() mutable -> absl::StatusOr<std::optional<Page>> {
    if (!reader) {
      GW_ASSIGN_OR_RETURN(reader, Open(disk, folder, expected));
    }
    GW_ASSIGN_OR_RETURN(std::optional<Page> page, reader->Next());
    if (page || reader->checksum() == expected.checksum()) return page;
    return Damaged(folder, "/", Printable(expected.name()), " belongs to another checkpoint");
  };
}

}  // namespace gradwire
