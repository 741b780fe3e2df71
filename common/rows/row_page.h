#pragma once

#include "common/base/payload.h"
#include "common/base/raw_vector.h"
#include "common/base/status.h"
#include "common/plan/page.h"

namespace gradwire {

// A v1::RowPage and its payload.
struct RowPage {
  // In floats, for a page of this table.
  static size_t RecordSize(const v1::RowPage& header, const v1::TableSpec& spec);
  // How many ids make a page of a good size.
  static uint32_t Capacity(const v1::RowPage& header, const v1::TableSpec& spec);
  // Reads a payload whose ids may lie in several buckets. An error says how it is malformed.
  static absl::StatusOr<RowPage> Decode(const v1::RowPage& header, const Payload& payload,
                                        const v1::TableSpec& spec);
  // Like Decode, but the ids must also be in order, and within the header's bucket and bounds.
  static absl::StatusOr<RowPage> Parse(const v1::RowPage& header, const Payload& payload,
                                       const v1::TableSpec& spec);

  // Adds the ids and the records of a page that follows this one.
  void Append(const RowPage& next);
  // Leaves only the header. The records stay where they are in memory.
  Payload TakePayload();

  v1::RowPage header;
  RawVector<uint64_t> ids;
  RawVector<uint64_t> ages;
  RawVector<float> records;
  RawVector<uint64_t> removed;
};

// A whole table, with distinct ids. The header says which table, and what it has for each id.
struct TableContents {
  v1::RowPage header;
  absl::Span<const uint64_t> ids;
  absl::Span<const float> records;
  absl::Span<const uint64_t> ages;
};

// Copies a table into its saved order.
RowPage SortRows(const TableContents& table, const v1::TableSpec& spec);
// Cuts a partition's share of a table that is in its saved order into pages, which borrow its
// memory. They cover all the partition's buckets, so writing them removes every other row.
std::vector<Page> CutIntoPages(const TableContents& table, const v1::PserverProgram& partition);

// That a page may be asked for, or may have this header.
absl::Status CheckRowPage(const v1::RowPage& header, const v1::TableSpec& spec);

// Reads `count` elements into `values`.
template <typename T>
void FillFrom(PayloadReader& reader, size_t count, RawVector<T>& values) {
  values.resize(count);
  reader.CopyTo(values.data(), count * sizeof(T));
}

// Takes over the vector's memory.
template <typename T>
Payload::Chunk OwningChunk(RawVector<T> values) {
  const auto owner = std::make_shared<const RawVector<T>>(std::move(values));
  return {{reinterpret_cast<const char*>(owner->data()), owner->size() * sizeof(T)}, owner};
}

}  // namespace gradwire
