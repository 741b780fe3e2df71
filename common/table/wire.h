// Rows in messages, as RowRun in proto/pserver.proto lays them out.

#pragma once

#include "common/base/payload.h"
#include "common/table/table_set.h"

namespace gradwire {

using RowRuns = google::protobuf::RepeatedPtrField<v1::RowRun>;

// What a payload has for each id.
enum class RowContents { kIds, kGradients };

// Adds a run of `rows` to a message. The payload borrows their memory.
void AppendRows(const Rows& rows, Range run, const v1::TableSpec& spec, RowContents contents,
                RowRuns& runs, Payload& payload);

// An error says how the message is malformed, for the pserver at `place`.
absl::StatusOr<std::vector<OwnedRows>> ParseRows(const RowRuns& runs, const Payload& payload,
                                                 const TableSet::Specs& specs, Place place,
                                                 RowContents contents);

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
