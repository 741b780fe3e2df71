// Rows in messages, as RowRun in proto/internal/pserver.proto lays them out.

#pragma once

#include "common/base/payload.h"
#include "common/rows/buckets.h"
#include "common/rows/row_page.h"
#include "common/rows/rows.h"
#include "common/rows/table_spec.h"
#include "proto/internal/pserver.pb.h"

namespace gradwire {

using RowRuns = google::protobuf::RepeatedPtrField<v1::RowRun>;

// What a payload has for each id.
enum class RowContents { kIds, kGradients };

// Adds a run of `rows` to a message. The payload borrows their memory.
void AppendRows(const Rows& rows, Range run, const v1::TableSpec& spec, RowContents contents,
                RowRuns& runs, Payload& payload);

// An error says how the message is malformed, for the pserver at `place`.
absl::StatusOr<std::vector<OwnedRows>> ParseRows(const RowRuns& runs, const Payload& payload,
                                                 const TableSpecs& specs, Place place,
                                                 RowContents contents);

}  // namespace gradwire
