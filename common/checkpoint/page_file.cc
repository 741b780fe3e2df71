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

// An extent ends with the record that takes it past this size. Neighbouring blocks of a file may go
// to different pservers, so a block of the default size gets an extent of its own.
constexpr uint64_t kExtentBytes = 512 << 10;

v1::PagePosition PositionOf(const v1::StatePage& page, bool at_its_end) {
  v1::PagePosition position;
  position.set_kind(page.body_case());
  if (const v1::TensorPage& tensor = page.tensor(); page.has_tensor()) {
    position.set_index(tensor.tensor());
    position.set_offset(tensor.offset() + (at_its_end ? tensor.size() - 1 : 0));
  } else {
    position.set_index(page.has_rows() ? page.rows().table() : page.table().table());
    position.set_offset(page.rows().bucket());
  }
  return position;
}

bool Precedes(const v1::PagePosition& a, const v1::PagePosition& b) {
  return std::pair(a.index(), a.offset()) < std::pair(b.index(), b.offset());
}

// Where an extent lies in its file, with the checksums before it and at its end.
struct Stretch {
  uint64_t begin = 0;
  uint64_t end = 0;
  uint64_t seed = 0;
  uint64_t checksum = 0;
};

// The last of the result comes first in the file.
std::vector<Stretch> StretchesToRead(const v1::CheckpointFile& file, const ExtentFilter& wanted) {
  if (file.index().empty()) return {{0, file.bytes(), 0, file.checksum()}};
  std::vector<Stretch> stretches;
  Stretch stretch;
  for (const v1::Extent& extent : file.index()) {
    stretch = {stretch.end, stretch.end + extent.bytes(), stretch.checksum, extent.checksum()};
    if (!wanted || wanted(extent)) stretches.push_back(stretch);
  }
  return {stretches.rbegin(), stretches.rend()};
}

absl::StatusOr<Disk::Reader> Open(Disk& disk, const std::string& path,
                                  const v1::CheckpointFile& expected) {
  // What cannot be read now may be whole, and is no reason to go back to an older checkpoint.
  GW_ASSIGN_OR_RETURN(const bool exists,
                      expected.name().find('/') != std::string::npos ? false : disk.Exists(path));
  if (!exists) return Damaged(path, " is missing");
  GW_ASSIGN_OR_RETURN(Disk::Reader file, disk.Open(path));
  if (file.size != expected.bytes())
    return Damaged(path, " has ", file.size, " bytes and not ", expected.bytes());
  return file;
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
  summary_.set_checksum(Fingerprint(line));
  return Write(absl::StrCat(line, "\n"));
}

absl::Status PageWriter::Append(const Page& page) {
  GW_CHECK(!page.fill);
  std::string joined;
  joined.reserve(page.payload.chunks().size() > 1 ? page.payload.size() : 0);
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
  AddToIndex(page.header, sizeof prefix + header.size() + payload.size());
  GW_RETURN_IF_ERROR(Write(absl::StrCat(AsBytes(absl::MakeSpan(&prefix, 1)), header)));
  return Write(payload);
}

void PageWriter::AddToIndex(const v1::StatePage& page, size_t record_bytes) {
  const v1::PagePosition first = PositionOf(page, false), last = PositionOf(page, true);
  auto& index = *summary_.mutable_index();
  if (index.empty() || index.rbegin()->bytes() >= kExtentBytes ||
      index.rbegin()->first().kind() != first.kind()) {
    *index.Add()->mutable_first() = first;
  }
  v1::Extent& extent = *index.rbegin();
  extent.set_bytes(extent.bytes() + record_bytes);
  extent.set_checksum(summary_.checksum());
  if (Precedes(first, extent.first())) *extent.mutable_first() = first;
  if (!Precedes(last, extent.last())) *extent.mutable_last() = last;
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
  GW_RETURN_IF_ERROR(VisitPages(pages, [this](const Page& page) { return Append(page); }));
  return Close();
}

PageReader::PageReader(MappedFile rest, std::string path, size_t offset, uint64_t checksum)
    : rest_(std::move(rest)), path_(std::move(path)), offset_(offset), checksum_(checksum) {}

absl::StatusOr<std::optional<Page>> PageReader::Next() {
  const absl::string_view rest = rest_.bytes;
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
  page.payload.Append({payload, rest_.owner});
  rest_.bytes.remove_prefix(size);
  offset_ += size;
  return page;
}

PageSource ReadPages(Disk& disk, const std::string& prefix, const v1::CheckpointFile& expected,
                     const ExtentFilter& wanted) {
  std::vector<Stretch> stretches = StretchesToRead(expected, wanted);
  if (stretches.empty()) return PagesOf({});
  const std::string path = prefix + Printable(expected.name());
  return [path, file = Open(disk, path, expected), stretches = std::move(stretches),
          reader = std::optional<PageReader>()]() mutable -> absl::StatusOr<std::optional<Page>> {
    GW_RETURN_IF_ERROR(file.status());
    for (; !stretches.empty(); stretches.pop_back(), reader.reset()) {
      if (const auto& [begin, end, seed, checksum] = stretches.back(); !reader) {
        if (begin > end || end > file->size) return Damaged(path, " does not fit its index");
        GW_ASSIGN_OR_RETURN(MappedFile bytes, file->read(begin, end - begin));
        reader.emplace(std::move(bytes), path, begin, seed);
      }
      GW_ASSIGN_OR_RETURN(std::optional<Page> page, reader->Next());
      if (page) return page;
      if (reader->checksum() != stretches.back().checksum)
        return Damaged(path, " belongs to another checkpoint");
    }
    return std::nullopt;
  };
}

}  // namespace gradwire
