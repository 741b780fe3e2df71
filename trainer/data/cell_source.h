// Rows that a program hands over as the text of their cells, to be scored.

#pragma once

#include "trainer/data/array_source.h"

namespace gradwire {

// One column for each of a model's inputs. It has a cell for each row, or none if it is absent.
// Bars divide the values of one cell.
using CellColumns = std::vector<std::vector<std::string>>;

// `spec` must outlive the result. `format` and `layout` are the model's.
Source NewCellSource(CellColumns columns, int64_t rows, const SampleSpec& spec,
                     const std::string& format, const v1::DataLayout& layout);

}  // namespace gradwire
