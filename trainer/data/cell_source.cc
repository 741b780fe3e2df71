#include "trainer/data/cell_source.h"

#include <algorithm>

#include "absl/strings/ascii.h"
#include "trainer/data/records.h"
#include "trainer/data/row_encoder.h"

namespace gradwire {
namespace {

class CellSource : public DataSource {
 public:
  CellSource(CellColumns columns, int64_t rows, RowEncoder encoder)
      : columns_(std::move(columns)), rows_(rows), encoder_(std::move(encoder)) {}

  int64_t size() const override { return rows_; }

  absl::Status Read(int64_t row, Sample& sample) const override {
    std::vector<absl::string_view> cells;
    cells.reserve(columns_.size());
    for (const std::vector<std::string>& column : columns_)
      cells.push_back(column.empty() ? "" : absl::StripAsciiWhitespace(column[row]));
    return encoder_.Encode(cells, sample);
  }

 private:
  const CellColumns columns_;
  const int64_t rows_;
  const RowEncoder encoder_;
};

}  // namespace

Source NewCellSource(CellColumns columns, int64_t rows, const SampleSpec& spec,
                     const std::string& format, const v1::DataLayout& layout) {
  GW_CHECK(columns.size() == spec.inputs.size());
  RowEncoder::Columns positions;
  for (std::vector<std::string>& column : columns) {
    GW_CHECK(column.empty() || std::ssize(column) == rows);
    // A file's reader leaves carriage returns out too.
    for (std::string& cell : column) std::erase(cell, '\r');
    const size_t index = positions.inputs.size();
    const bool ignored = std::ranges::count(layout.ignored_names(), spec.inputs[index].name) > 0;
    positions.inputs.push_back(ignored ? std::nullopt : std::optional(index));
  }
  const RowEncoder::Ids ids = format == kCsv      ? RowEncoder::kHashed
                              : format == kCriteo ? RowEncoder::kHexadecimal
                                                  : RowEncoder::kDecimal;
  return std::make_shared<CellSource>(std::move(columns), rows,
                                      RowEncoder(spec, std::move(positions), '.', ids));
}

}  // namespace gradwire
