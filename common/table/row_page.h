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

}  // namespace gradwire
