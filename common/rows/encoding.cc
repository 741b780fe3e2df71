#include "common/rows/encoding.h"

#include <algorithm>

#include "common/base/fingerprint.h"
#include "common/base/report.h"

namespace gradwire {
namespace {

size_t FloatsPerId(const v1::TableSpec& spec, RowContents contents) {
  return contents == RowContents::kIds ? 0 : spec.width();
}

bool HasSightings(const v1::TableSpec& spec, RowContents contents) {
  return contents == RowContents::kGradients && CountsSightings(spec);
}

}  // namespace

void AppendRows(const Rows& rows, const Runs& own, const v1::TableSpec& spec, RowContents contents,
                RowRuns& runs, Payload& payload) {
  wire::RowRun& added = *runs.Add();
  added.set_table(rows.table);
  added.set_count(own.ids());
  const auto append = [&](auto values, size_t width) {
    for (const Range& run : own)
      payload.Append({AsBytes(values.subspan(run.begin * width, run.size() * width))});
  };
  append(rows.ids, 1);
  append(rows.values, FloatsPerId(spec, contents));
  append(rows.sightings, HasSightings(spec, contents));
}

absl::StatusOr<std::vector<OwnedRows>> ParseRows(const RowRuns& runs, const Payload& payload,
                                                 const v1::PserverProgram& partition,
                                                 RowContents contents) {
  std::vector<OwnedRows> all;
  PayloadReader reader(payload);
  for (const wire::RowRun& run : runs) {
    if (run.table() >= static_cast<size_t>(partition.tables_size())) {
      return Invalid("there is no table ", run.table());
    }
    if (!all.empty() && run.table() <= all.back().table) {
      return Invalid("table ", run.table(), " is out of order");
    }
    const v1::TableSpec& spec = partition.tables(run.table());
    const size_t count = run.count(), floats = count * FloatsPerId(spec, contents);
    const size_t sightings = HasSightings(spec, contents) ? count : 0;
    if (8 * count + 4 * (floats + sightings) > reader.remaining()) {
      return Invalid("its payload is too short for its rows");
    }
    OwnedRows& rows = all.emplace_back(OwnedRows{run.table()});
    FillFrom(reader, count, rows.ids);
    FillFrom(reader, floats, rows.values);
    FillFrom(reader, sightings, rows.sightings);
    Range buckets;
    for (const uint64_t id : rows.ids) {
      if (buckets.contains(BucketOf(id))) continue;
      buckets = RangeFrom(partition, run.table(), BucketOf(id));
      if (!buckets.contains(BucketOf(id))) return Invalid("id ", id, " is not on this pserver");
    }
  }
  if (reader.remaining() > 0) return Invalid("its payload is too long for its rows");
  return all;
}

void AppendQueries(absl::Span<const RowQuery> queries, const v1::PserverProgram& partition,
                   RowRuns& runs, Payload& payload) {
  for (const RowQuery& query : queries) {
    const Runs own = RunsOf(partition, query.table, query.ids);
    if (own.ids() == 0) continue;
    AppendRows({query.table, query.ids}, own, partition.tables(query.table), RowContents::kIds,
               runs, payload);
  }
  payload = payload.Copy();
}

absl::Status CopyRows(const Payload& response, const v1::PserverProgram& partition,
                      absl::Span<const RowQuery> queries) {
  PayloadReader reader(response);
  for (const RowQuery& query : queries) {
    const size_t width = partition.tables(query.table).width();
    for (const Range& run : RunsOf(partition, query.table, query.ids)) {
      const size_t bytes = run.size() * width * sizeof(float);
      if (bytes > reader.remaining()) return Invalid("it has sent too few rows");
      reader.CopyTo(query.values + run.begin * width, bytes);
    }
  }
  return reader.remaining() == 0 ? absl::OkStatus() : Invalid("it has sent too many rows");
}

absl::Status CheckRowsFit(const v1::Plan& plan, absl::Span<const Rows> tables) {
  for (int i = 0; i < plan.pservers_size(); ++i) {
    size_t bytes = 0;
    for (const Rows& rows : tables) {
      bytes += RunsOf(plan.pservers(i), rows.table, rows.ids).ids() *
               MessageBytesPerId(plan.trainer().tables(rows.table));
    }
    if (bytes <= kMaxRowBytes) continue;
    return Exhausted("a batch needs ", FormatBytes(bytes), " of rows from pserver ", i,
                     ", and a message holds ", FormatBytes(kMaxRowBytes),
                     "; use smaller batches or more pservers");
  }
  return absl::OkStatus();
}

absl::Status TooManyRowsForAnExchange() {
  return Exhausted("an exchange has more than the ", FormatBytes(kMaxRowBytes),
                   " of rows that a message holds for one pserver; use more --fragments or "
                   "pservers, or fewer --local_steps");
}

}  // namespace gradwire
