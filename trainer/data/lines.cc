#include "trainer/data/lines.h"

#include <algorithm>

#include "common/base/fingerprint.h"
#include "common/base/report.h"
#include "trainer/data/text_reader.h"
#include "trainer/data/windows.h"

namespace gradwire {
namespace {

absl::Status AtLine(const LineFormat& format, const Line& line, const absl::Status& status) {
  if (status.ok()) return status;
  return Annotate(status, absl::StrCat(format.paths[line.file], ":", line.number));
}

// Its text is empty at the end.
absl::StatusOr<Line> NextRow(const LineFormat& format, TextFiles& files) {
  while (true) {
    GW_ASSIGN_OR_RETURN(const absl::string_view text, files.Next());
    if (text.empty()) return Line();
    const Line line{text, files.file(), files.line()};
    if (format.IsRow(line)) return line;
  }
}

struct TextWindow : DataSource {
  int64_t size() const override { return rows.size(); }
  absl::Status Read(int64_t row, Sample& sample) const override {
    return AtLine(*format, rows[row], format->Parse(rows[row], sample));
  }

  void Add(Line row) {
    constexpr size_t kChunk = 1 << 20;
    if (chunks.empty() || chunks.back().size() + row.text.size() > chunks.back().capacity()) {
      chunks.emplace_back().reserve(std::max(kChunk, row.text.size()));
    }
    std::vector<char>& chunk = chunks.back();
    chunk.insert(chunk.end(), row.text.begin(), row.text.end());
    row.text = {chunk.data() + chunk.size() - row.text.size(), row.text.size()};
    rows.push_back(row);
  }

  std::shared_ptr<const LineFormat> format;
  // They never grow past what they reserve, so the rows can point into them.
  std::vector<std::vector<char>> chunks;
  std::vector<Line> rows;
};

class LineCursor : public Cursor {
 public:
  explicit LineCursor(std::shared_ptr<const LineFormat> format)
      : format_(std::move(format)), files_(format_->paths, TextReader::kLines) {}

  absl::StatusOr<Source> Next(int64_t rows) override {
    auto window = std::make_shared<TextWindow>();
    window->format = format_;
    while (window->size() < rows) {
      GW_ASSIGN_OR_RETURN(const Line row, NextRow(*format_, files_));
      if (row.text.empty()) break;
      window->Add(row);
    }
    return window;
  }

 private:
  const std::shared_ptr<const LineFormat> format_;
  TextFiles files_;
};

absl::StatusOr<TextSummary> Summarize(const LineFormat& format) {
  TextSummary summary{ListSome(format.paths)};
  int64_t values = 0;
  GW_RETURN_IF_ERROR(ForEachRow(format, [&](const Line& row) -> absl::Status {
    GW_ASSIGN_OR_RETURN(const int64_t count, format.Inspect(row));
    values += count;
    ++summary.rows;
    summary.bytes += row.text.size();
    summary.fingerprint = Fingerprint(row.text, summary.fingerprint);
    return absl::OkStatus();
  }));
  if (summary.rows == 0) return Invalid(summary.name, ": it has no rows");
  summary.values_per_row = std::max<int64_t>(1, values / summary.rows);
  return summary;
}

}  // namespace

absl::Status ForEachRow(const LineFormat& format,
                        absl::FunctionRef<absl::Status(const Line&)> visit) {
  TextFiles files(format.paths, TextReader::kLines);
  while (true) {
    GW_ASSIGN_OR_RETURN(const Line row, NextRow(format, files));
    if (row.text.empty()) return absl::OkStatus();
    GW_RETURN_IF_ERROR(AtLine(format, row, visit(row)));
  }
}

absl::StatusOr<Source> OpenLines(const std::shared_ptr<const LineFormat>& format,
                                 const SampleSpec& spec, std::optional<int64_t> shuffle_window) {
  GW_ASSIGN_OR_RETURN(TextSummary summary, Summarize(*format));
  if (const int64_t window = summary.Window(shuffle_window); window < summary.rows) {
    return NewWindowedSource(std::move(summary), window,
                             [format] { return std::make_unique<LineCursor>(format); });
  }
  LineCursor cursor(format);
  GW_ASSIGN_OR_RETURN(const Source text, ReadWindow(cursor, summary.rows, summary));
  return Materialize(*text, spec, summary.rows);
}

}  // namespace gradwire
