#include "trainer/data/csv_cells.h"

#include <algorithm>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/strip.h"

namespace gradwire {
namespace {

// A number or a plain name, such as "-5" or "@ann", may be a key, and calls nothing.
bool IsFormula(absl::string_view text) {
  if (text.empty() || !absl::StrContains("=+-@", text[0])) return false;
  const auto is_plain = [](char c) {
    return absl::ascii_isalnum(c) || absl::StrContains("_.-", c);
  };
  return text[0] == '=' ||
         !(std::ranges::all_of(text.substr(1), is_plain) || NumberOfCell(text, '.'));
}

}  // namespace

void CellSplitter::AddCell(void* bytes, size_t size, void* splitter) {
  CellSplitter& self = *static_cast<CellSplitter*>(splitter);
  const absl::string_view cell = absl::StripAsciiWhitespace({static_cast<char*>(bytes), size});
  char* const begin = self.text_.data() + self.used_;
  const char* const end = self.has_returns_
                              ? std::remove_copy(cell.begin(), cell.end(), begin, '\r')
                              : std::copy(cell.begin(), cell.end(), begin);
  self.used_ += self.cells_.emplace_back(begin, end - begin).size();
}

Cells CellSplitter::Split(absl::string_view row, char delimiter) {
  // Old Windows programs end a file with Ctrl-Z.
  row = absl::StripSuffix(row, "\x1a");
  if (text_.size() < row.size()) text_.resize(row.size());
  used_ = 0;
  has_returns_ = absl::StrContains(row, '\r');
  cells_.clear();
  csv_set_delim(&parser_, delimiter);
  // The parser's own buffer grows by this much, and so only once for a row.
  csv_set_blk_size(&parser_, row.size() + 1);
  GW_CHECK(csv_parse(&parser_, row.data(), row.size(), AddCell, nullptr, this) == row.size());
  csv_fini(&parser_, AddCell, nullptr, this);
  if (cells_.empty()) cells_.emplace_back();
  return cells_;
}

std::string QuoteCell(absl::string_view text) {
  std::string cell = absl::StrCat(IsFormula(text) ? "'" : "", text);
  if (cell.find_first_of(",;\t\"\r\n") == cell.npos) return cell;
  std::string quoted(2 * cell.size() + 2, ' ');
  quoted.resize(csv_write(quoted.data(), quoted.size(), cell.data(), cell.size()));
  return quoted;
}

}  // namespace gradwire
