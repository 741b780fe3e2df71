#pragma once

#include "common/base/payload.h"
#include "common/base/raw_vector.h"
#include "common/base/status.h"
#include "proto/plan.pb.h"
#include "proto/state.pb.h"

namespace gradwire {

// A v1::RowPage and its payload.
struct RowPage {
  // In floats, for a page of this table.
  static size_t RecordSize(const v1::RowPage& header, const v1::TableSpec& spec);
  // How many ids make a page of a good size.
  static uint32_t Capacity(const v1::RowPage& header, const v1::TableSpec& spec);
  // An error says how it is malformed.
  static absl::StatusOr<RowPage> Parse(const v1::RowPage& header, const Payload& payload,
                                       const v1::TableSpec& spec);

  // Leaves only the header.
  Payload TakePayload();

  v1::RowPage header;
  RawVector<uint64_t> ids;
  RawVector<uint64_t> ages;
  RawVector<float> records;
};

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
