// Parquet files are read by DuckDB's program, which writes their rows to a pipe as CSV. From there
// on they are text, so they stream, resume and hash as text does.

#pragma once

#include "trainer/data/byte_reader.h"

namespace gradwire {

// Goes by the file's first bytes.
bool IsParquet(const std::string& path);

// The rows as CSV with a header, and with bars between the entries of a list.
absl::StatusOr<std::unique_ptr<ByteReader>> OpenParquet(const std::string& path);

}  // namespace gradwire
