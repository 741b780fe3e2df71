#include "common/rows/row_page.h"

#include <algorithm>

#include "common/base/report.h"
#include "common/plan/limits.h"
#include "common/rows/buckets.h"

namespace gradwire {
namespace {

size_t BytesPerId(const v1::RowPage& header, const v1::TableSpec& spec) {
  return 8 + 8 * header.training() + 4 * RowPage::RecordSize(header, spec);
}

}  // namespace

size_t RowPage::RecordSize(const v1::RowPage& header, const v1::TableSpec& spec) {
  if (header.candidates()) return 1;
  return size_t{spec.width()} * (header.weights() + header.training() * spec.states());
}

uint32_t RowPage::Capacity(const v1::RowPage& header, const v1::TableSpec& spec) {
  return (8 << 20) / BytesPerId(header, spec);
}

absl::Status CheckRowPage(const v1::RowPage& header, const v1::TableSpec& spec) {
  if (header.bucket() >= kBuckets) return Invalid("there is no bucket ", header.bucket());
  if (header.candidates() && !(header.weights() && header.training())) {
    return Invalid("a page of candidates must be whole");
  }
  if (header.count() * BytesPerId(header, spec) <= kMaxRowBytes) return absl::OkStatus();
  return Invalid("a page holds ", FormatBytes(kMaxRowBytes), " at most");
}

absl::StatusOr<RowPage> RowPage::Parse(const v1::RowPage& header, const Payload& payload,
                                       const v1::TableSpec& spec) {
  GW_RETURN_IF_ERROR(CheckRowPage(header, spec));
  const size_t count = header.count();
  if (payload.size() != count * BytesPerId(header, spec)) {
    return Invalid("a page of ", Count(count, "row"), " of table ", Printable(spec.name()),
                   " cannot have ", payload.size(), " bytes");
  }
  RowPage page{header};
  PayloadReader reader(payload);
  FillFrom(reader, count, page.ids);
  FillFrom(reader, count * header.training(), page.ages);
  FillFrom(reader, count * RecordSize(header, spec), page.records);
  for (size_t i = 0; i < count; ++i) {
    const uint64_t id = page.ids[i];
    if (id < header.first() || id > header.last() || BucketOf(id) != header.bucket() ||
        (i > 0 && id <= page.ids[i - 1])) {
      return Invalid("id ", id, " is out of place in its page");
    }
  }
  if (std::any_of(page.ages.begin(), page.ages.end(), [](uint64_t age) { return age >> 56; })) {
    return Invalid("the age of a row must be from 0 to below 2^56");
  }
  return page;
}

Payload RowPage::TakePayload() {
  Payload payload;
  payload.Append(OwningChunk(std::exchange(ids, {})));
  payload.Append(OwningChunk(std::exchange(ages, {})));
  payload.Append(OwningChunk(std::exchange(records, {})));
  return payload;
}

}  // namespace gradwire
