// The cells of a row of CSV, through libcsv.

#pragma once

#include <csv.h>

#include <string>
#include <vector>

#include "trainer/data/cells.h"

namespace gradwire {

class CellSplitter {
 public:
  CellSplitter() { csv_init(&parser_, 0); }
  ~CellSplitter() { csv_free(&parser_); }
  CellSplitter(const CellSplitter&) = delete;
  CellSplitter& operator=(const CellSplitter&) = delete;

  // `row` is one of TextReader::kCsvRows. There is at least one cell. They have no quotes, carriage
  // returns or spaces around them, and are valid until the next call.
  Cells Split(absl::string_view row, char delimiter);

 private:
  static void AddCell(void* bytes, size_t size, void* splitter);

  csv_parser parser_{};
  // The cells lie one after another in the first `used_` bytes.
  std::string text_;
  size_t used_ = 0;
  bool has_returns_ = false;
  std::vector<absl::string_view> cells_;
};

// Returns the text as a cell between commas. What a spreadsheet would run as a formula gets an
// apostrophe in front.
std::string QuoteCell(absl::string_view text);

}  // namespace gradwire
