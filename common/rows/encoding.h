// Rows in messages, as RowRun in proto/internal/step.proto lays them out.

#pragma once

#include "common/base/payload.h"
#include "common/rows/buckets.h"
#include "common/rows/row_page.h"
#include "common/rows/rows.h"
#include "common/rows/table_spec.h"
#include "proto/internal/step.pb.h"

namespace gradwire {

using RowRuns = google::protobuf::RepeatedPtrField<wire::RowRun>;

// What a payload has for each id.
enum class RowContents { kIds, kGradients };

// Adds those of `rows` that are at the positions `own` to a message. The payload borrows their
// memory.
void AppendRows(const Rows& rows, const Runs& own, const v1::TableSpec& spec, RowContents contents,
                RowRuns& runs, Payload& payload);

// Reads a message's rows for one partition. An error says how the message is malformed.
absl::StatusOr<std::vector<OwnedRows>> ParseRows(const RowRuns& runs, const Payload& payload,
                                                 const v1::PserverProgram& partition,
                                                 RowContents contents);

// Adds the ids that a partition has to a request. The payload gets a copy of them.
void AppendQueries(absl::Span<const RowQuery> queries, const v1::PserverProgram& partition,
                   RowRuns& runs, Payload& payload);
// Copies the rows of that partition's response into the queries. An error says how it is malformed.
absl::Status CopyRows(const Payload& response, const v1::PserverProgram& partition,
                      absl::Span<const RowQuery> queries);

// What a row counts toward a message's limit. Its id and its sightings count too, so that rows that
// could be read can also be pushed.
inline size_t MessageBytesPerId(const v1::TableSpec& spec) { return 12 + 4 * size_t{spec.width()}; }
// Checks that no partition's share of these rows is too large for a message.
absl::Status CheckRowsFit(const v1::Plan& plan, absl::Span<const Rows> tables);
// The error for that limit in mode geo, where other flags decide how many rows a message has.
absl::Status TooManyRowsForAnExchange();

}  // namespace gradwire
