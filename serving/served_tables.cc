#include "serving/served_tables.h"

#include <cstring>

namespace gradwire {

bool ServedTables::Table::IsAlive(const float* record) const {
  uint64_t expires = UINT64_MAX;
  if (record != nullptr && expire_after != 0) std::memcpy(&expires, record + width, sizeof expires);
  return record != nullptr && expires > steps;
}

void ServedTables::AddTable(size_t width, uint64_t expire_after) {
  const size_t stamp = expire_after == 0 ? 0 : sizeof(uint64_t) / sizeof(float);
  tables_.push_back({width, expire_after, RecordMap(width + stamp, pool_)});
}

absl::Status ServedTables::Write(Table& table, absl::Span<const uint64_t> ids, const float* values,
                                 size_t stride, absl::Span<const uint64_t> ages) {
  constexpr size_t kAhead = 16;
  RawVector<float*> records(ids.size());
  table.rows.Find(ids, records.data());
  for (size_t i = 0; i < ids.size(); ++i) {
    if (i + kAhead < ids.size()) __builtin_prefetch(records[i + kAhead], 1);
    if (records[i] == nullptr) {
      GW_ASSIGN_OR_RETURN(records[i], table.rows.FindOrInsert(ids[i]));
    }
    std::copy_n(values + i * stride, table.width, records[i]);
    if (table.expire_after == 0) continue;
    const uint64_t age = ages.empty() ? 0 : std::min(ages[i], table.expire_after);
    const uint64_t expires = table.steps + table.expire_after - age;
    std::memcpy(records[i] + table.width, &expires, sizeof expires);
  }
  return absl::OkStatus();
}

absl::Status ServedTables::Write(const RowPage& page) {
  Table& table = tables_[page.header.table()];
  for (const uint64_t id : page.removed) {
    if (table.rows.Find(id) != nullptr) table.rows.Erase(id);
  }
  if (page.ids.empty()) return absl::OkStatus();
  GW_RETURN_IF_ERROR(table.rows.Reserve(page.header.bucket(), page.ids.size()));
  return Write(table, page.ids, page.records.data(), page.records.size() / page.ids.size(),
               page.ages);
}

absl::Status ServedTables::Write(const Rows& rows) {
  constexpr size_t kRun = 4096;
  Table& table = tables_[rows.table];
  for (size_t first = 0; first < rows.ids.size(); first += kRun) {
    GW_RETURN_IF_ERROR(Write(table, rows.ids.subspan(first, kRun),
                             &rows.values[first * table.width], table.width, {}));
  }
  return absl::OkStatus();
}

void ServedTables::Read(const RowQuery& query) const {
  const Table& table = tables_[query.table];
  RawVector<float*> records(query.ids.size());
  table.rows.Find(query.ids, records.data());
  float* values = query.values;
  for (const float* record : records) {
    values = table.IsAlive(record) ? std::copy_n(record, table.width, values)
                                   : std::fill_n(values, table.width, 0.0f);
  }
}

std::vector<uint64_t> ServedTables::Ids(uint32_t table) const {
  std::vector<uint64_t> ids;
  for (uint32_t bucket = 0; bucket < kBuckets; ++bucket) {
    tables_[table].rows.ForEach(bucket, [&](uint64_t id, const float* record) {
      if (tables_[table].IsAlive(record)) ids.push_back(id);
    });
  }
  return ids;
}

uint64_t ServedTables::CountRows() const {
  uint64_t rows = 0;
  for (const Table& table : tables_) {
    for (uint32_t bucket = 0; bucket < kBuckets; ++bucket) rows += table.rows.size(bucket);
  }
  return rows;
}

uint64_t ServedTables::CountBytes() const {
  uint64_t bytes = 0;
  for (const Table& table : tables_) bytes += table.rows.bytes();
  return bytes;
}

}  // namespace gradwire
