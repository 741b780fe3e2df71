#include "pserver/storage/disk_reads.h"

#include <algorithm>
#include <cstring>

#include "common/base/fingerprint.h"

namespace gradwire {

uint32_t RowHeader::Checksum(size_t bytes, uint64_t seed) const {
  return Fingerprint({reinterpret_cast<const char*>(contents()), bytes - sizeof(RowHeader)},
                     seed ^ reinterpret_cast<uintptr_t>(handle) ^ uint64_t{order} << 34);
}

size_t DiskReads::Add(const Place& place) {
  const size_t start = starts_.emplace_back(rows_.size());
  rows_.resize(start + place.bytes);
  if (place.unwritten != nullptr) {
    std::memcpy(&rows_[start], place.unwritten, place.bytes);
  } else {
    requests_.push_back({place, start});
  }
  return starts_.size() - 1;
}

absl::Status DiskReads::Read() {
  if (write_.valid()) GW_RETURN_IF_ERROR(write_.get());
  if (requests_.empty()) return absl::OkStatus();
  std::ranges::sort(requests_, {}, [](const Request& r) { return std::pair(r.file, r.offset); });
  // It holds the widest row too. Each thread keeps one, since new memory would cost page faults.
  constexpr size_t kBufferBytes = 1 << 20;
  thread_local const std::shared_ptr<char[]> buffer = direct_io::NewBuffer(kBufferBytes);
  for (absl::Span<const Request> rest = requests_; !rest.empty();) {
    GW_ASSIGN_OR_RETURN(const size_t count, ReadSome(rest, buffer.get(), kBufferBytes));
    rest.remove_prefix(count);
  }
  return absl::OkStatus();
}

absl::StatusOr<size_t> DiskReads::ReadSome(absl::Span<const Request> requests, char* buffer,
                                           size_t room) {
  const ScratchFile& file = *requests[0].file;
  std::vector<ScratchFile::Extent> extents;
  std::vector<const char*> places;
  size_t used = 0;
  for (const Request& request : requests) {
    const uint64_t begin = request.offset / direct_io::kAlignment * direct_io::kAlignment;
    const uint64_t end = direct_io::Aligned(request.offset + request.bytes);
    // Neighbouring rows share an extent.
    const uint64_t covered = extents.empty() ? 0 : extents.back().offset + extents.back().size;
    const bool extends = !extents.empty() && begin <= covered;
    const size_t more = end - (extends ? covered : begin);
    if (request.file != &file || used + more > room) break;
    if (!extends) extents.push_back({begin, buffer + used, 0});
    extents.back().size += more;
    used += more;
    places.push_back(extents.back().data + (request.offset - extents.back().offset));
  }
  GW_CHECK(!places.empty());
  GW_RETURN_IF_ERROR(file.Read(extents));
  for (size_t i = 0; i < places.size(); ++i) {
    const Request& request = requests[i];
    const auto* row =
        static_cast<RowHeader*>(std::memcpy(&rows_[request.start], places[i], request.bytes));
    if (row->link != row->Checksum(request.bytes, request.seed))
      return file.Error("a row is not as it was written; the disk may be failing");
  }
  return places.size();
}

void DiskReads::Deliver() const {
  for (const auto& use : uses_) use(*this);
}

absl::Status DiskReads::ReadAndDeliver() {
  GW_RETURN_IF_ERROR(Read());
  Deliver();
  return absl::OkStatus();
}

}  // namespace gradwire
