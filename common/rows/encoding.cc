#include "common/rows/encoding.h"

#include <algorithm>

#include "common/base/fingerprint.h"

namespace gradwire {
namespace {

size_t FloatsPerId(const v1::TableSpec& spec, RowContents contents) {
  return contents == RowContents::kIds ? 0 : spec.width();
}

bool HasSightings(const v1::TableSpec& spec, RowContents contents) {
  return contents == RowContents::kGradients && CountsSightings(spec);
}

}  // namespace

void AppendRows(const Rows& rows, Range run, const v1::TableSpec& spec, RowContents contents,
                RowRuns& runs, Payload& payload) {
  v1::RowRun& added = *runs.Add();
  added.set_table(rows.table);
  added.set_count(run.size());
  const size_t width = FloatsPerId(spec, contents);
  payload.Append({AsBytes(rows.ids.subspan(run.begin, run.size()))});
  payload.Append({AsBytes(rows.values.subspan(run.begin * width, run.size() * width))});
  if (HasSightings(spec, contents)) {
    payload.Append({AsBytes(rows.sightings.subspan(run.begin, run.size()))});
  }
}

absl::StatusOr<std::vector<OwnedRows>> ParseRows(const RowRuns& runs, const Payload& payload,
                                                 const TableSpecs& specs, Place place,
                                                 RowContents contents) {
  std::vector<OwnedRows> all;
  PayloadReader reader(payload);
  for (const v1::RowRun& run : runs) {
    if (run.table() >= static_cast<size_t>(specs.size())) {
      return Invalid("there is no table ", run.table());
    }
    if (!all.empty() && run.table() <= all.back().table) {
      return Invalid("table ", run.table(), " is out of order");
    }
    const v1::TableSpec& spec = specs[run.table()];
    const size_t count = run.count(), floats = count * FloatsPerId(spec, contents);
    const size_t sightings = HasSightings(spec, contents) ? count : 0;
    if (8 * count + 4 * (floats + sightings) > reader.remaining()) {
      return Invalid("its payload is too short for its rows");
    }
    OwnedRows& rows = all.emplace_back(OwnedRows{run.table()});
    FillFrom(reader, count, rows.ids);
    FillFrom(reader, floats, rows.values);
    FillFrom(reader, sightings, rows.sightings);
    const Range buckets = place.Buckets(run.table());
    const auto foreign = std::find_if(rows.ids.begin(), rows.ids.end(),
                                      [&](uint64_t id) { return !buckets.contains(BucketOf(id)); });
    if (foreign != rows.ids.end()) return Invalid("id ", *foreign, " is not on this pserver");
  }
  if (reader.remaining() > 0) return Invalid("its payload is too long for its rows");
  return all;
}

}  // namespace gradwire
