#pragma once

#include "common/rows/encoding.h"
#include "pserver/storage/table_set.h"

namespace gradwire::pserver {

// A pserver's buckets of the tables, and the messages that read them outside a step. An
// INVALID_ARGUMENT has changed nothing.
class RowServer {
 public:
  RowServer(TableSpecs specs, Place place, uint64_t memory)
      : specs_(std::move(specs)), place_(place), tables_(specs_, memory) {}

  absl::StatusOr<std::vector<OwnedRows>> Parse(const RowRuns& runs, const Payload& payload,
                                               RowContents contents) const {
    return ParseRows(runs, payload, specs_, place_, contents);
  }

  absl::Status CheckBucket(uint32_t table, uint32_t bucket) const;

  // ReadRows, ScanRows or CountRows. Returns the answer's payload.
  absl::StatusOr<Payload> Answer(const v1::Question& question, const Payload& payload,
                                 v1::Answer& answer) const;

  // "1200 rows of 3 tables (153.6 kB)".
  std::string Describe() const;

  TableSet& tables() { return tables_; }
  const TableSet& tables() const { return tables_; }
  Place place() const { return place_; }

 private:
  absl::StatusOr<Payload> Read(const v1::ReadRows& read, const Payload& payload) const;
  absl::StatusOr<Payload> Scan(const v1::ScanRows& scan) const;

  const TableSpecs specs_;
  const Place place_;
  TableSet tables_;
};

}  // namespace gradwire::pserver
