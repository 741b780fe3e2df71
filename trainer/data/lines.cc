#include "trainer/data/lines.h"

#include <algorithm>

#include "common/base/fingerprint.h"
#include "common/base/machine.h"
#include "common/base/random.h"
#include "common/base/report.h"
#include "trainer/data/label_order.h"
#include "trainer/data/thousands.h"

namespace gradwire {
namespace {

absl::Status AtLine(const LineFormat& format, const Line& line, const absl::Status& status) {
  if (status.ok()) return status;
  return Annotate(status, absl::StrCat(format.files.paths()[line.file], ":", line.number));
}

struct TextWindow : DataSource {
  int64_t size() const override { return rows.size(); }
  absl::Status Read(int64_t row, Sample& sample) const override {
    return AtLine(*format, rows[row], format->Parse(rows[row], sample));
  }
  std::optional<uint64_t> fingerprint() const override { return hash; }

  void Prefetch(absl::Span<const int64_t> wanted) const override {
    constexpr size_t kLineBytes = 64, kMostBytes = 8 * kLineBytes;
    for (const int64_t row : wanted) __builtin_prefetch(&rows[row]);
    for (const int64_t row : wanted) {
      const absl::string_view text = rows[row].text.substr(0, kMostBytes);
      for (size_t i = 0; i < text.size(); i += kLineBytes) __builtin_prefetch(&text[i]);
      __builtin_prefetch(&text.back());
    }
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
  // It is set if the window has all the rows.
  std::optional<uint64_t> hash;
};

class LineCursor : public Cursor {
 public:
  explicit LineCursor(std::shared_ptr<const LineFormat> format)
      : format_(std::move(format)), files_(format_->files) {}

  absl::StatusOr<Source> Next(int64_t rows) override { return NextText(rows); }

  absl::StatusOr<std::shared_ptr<TextWindow>> NextText(int64_t rows) {
    auto window = std::make_shared<TextWindow>();
    window->format = format_;
    window->rows.reserve(rows);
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

// Keeps the rows whose index has a low enough hash, and lowers that bound as the sample grows.
class Sampler {
 public:
  explicit Sampler(std::vector<SampledRow>& sample) : sample_(sample) {}

  void Offer(int64_t index, const Line& row) {
    constexpr size_t kMaxRows = 1 << 14, kMaxBytes = 16 << 20;
    if (!Keeps(index)) return;
    sample_.push_back({index, std::string(row.text), row.file, row.number});
    bytes_ += row.text.size();
    if (sample_.size() <= kMaxRows && (bytes_ <= kMaxBytes || sample_.size() < 4)) return;
    bound_ /= 2;
    std::erase_if(sample_, [this](const SampledRow& kept) {
      if (!Keeps(kept.index)) bytes_ -= kept.text.size();
      return !Keeps(kept.index);
    });
  }

 private:
  bool Keeps(int64_t index) const { return RandomAt(0, index) <= bound_; }

  std::vector<SampledRow>& sample_;
  uint64_t bound_ = UINT64_MAX;
  size_t bytes_ = 0;
};

// The survey's sample.
TextWindow TextOf(const std::shared_ptr<const LineFormat>& format, const LineSurvey& survey) {
  TextWindow text;
  text.format = format;
  for (const SampledRow& row : survey.sample) text.rows.push_back(row.line());
  return text;
}

bool IsSorted(const std::shared_ptr<const LineFormat>& format, const LineSurvey& survey,
              const SampleSpec& spec, int64_t window) {
  const TextWindow text = TextOf(format, survey);
  RowReader reader(spec);
  std::vector<RowLabel> labels;
  for (int64_t i = 0; i < text.size(); ++i) {
    // A bad row is named when training comes to it.
    if (reader.Read(text, i).ok()) labels.push_back({survey.sample[i].index, reader.label()});
  }
  return IsSortedByLabel(std::move(labels), spec.label == SampleSpec::kClass, survey.summary.rows,
                         window);
}

// Most faults are in many rows, and so show before training does.
absl::Status CheckSample(const std::shared_ptr<const LineFormat>& format, const LineSurvey& survey,
                         const SampleSpec& spec) {
  const TextWindow text = TextOf(format, survey);
  RowReader reader(spec);
  for (int64_t i = 0; i < text.size(); ++i) GW_RETURN_IF_ERROR(reader.Read(text, i));
  return absl::OkStatus();
}

absl::Status CheckFitsInMemory(const TextSummary& summary) {
  // Every trainer must decide alike, so the machine's memory can only make it an error.
  constexpr double kMaxBytes = uint64_t{2} << 30;
  const double bytes = 1.0 * summary.rows * summary.values_per_row * sizeof(double);
  if (bytes <= std::min<double>(kMaxBytes, UsableMemoryBytes())) return absl::OkStatus();
  return Refused(summary.name, " is sorted by its label, and too large to be shuffled in memory; ",
                 "shuffle its rows on disk, or accept their order with a --shuffle_window");
}

}  // namespace

absl::StatusOr<Line> NextRow(const LineFormat& format, TextFiles& files) {
  while (true) {
    GW_ASSIGN_OR_RETURN(const absl::string_view text, files.Next());
    if (text.empty()) return Line();
    const Line line{text, files.file(), files.line()};
    if (format.IsRow(line)) return line;
  }
}

absl::Status ForEachRow(const LineFormat& format,
                        absl::FunctionRef<absl::Status(const Line&)> visit) {
  TextFiles files(format.files);
  while (true) {
    GW_ASSIGN_OR_RETURN(const Line row, NextRow(format, files));
    if (row.text.empty()) return absl::OkStatus();
    GW_RETURN_IF_ERROR(AtLine(format, row, visit(row)));
  }
}

absl::StatusOr<LineSurvey> SurveyLines(const LineFormat& format) {
  LineSurvey survey{{ListSome(format.files.paths())}};
  TextSummary& summary = survey.summary;
  Sampler sampler(survey.sample);
  int64_t values = 0;
  GW_RETURN_IF_ERROR(ForEachRow(format, [&](const Line& row) -> absl::Status {
    GW_ASSIGN_OR_RETURN(const int64_t count, format.Inspect(row));
    values += count;
    sampler.Offer(summary.rows++, row);
    summary.bytes += row.text.size();
    summary.fingerprint = Fingerprint(row.text, summary.fingerprint);
    return absl::OkStatus();
  }));
  if (summary.rows == 0) return Invalid(summary.name, ": it has no rows");
  summary.values_per_row = std::max<int64_t>(1, values / summary.rows);
  return survey;
}

absl::StatusOr<Source> OpenLines(const std::shared_ptr<const LineFormat>& format,
                                 const LineSurvey& survey, const SampleSpec& spec,
                                 const DataOptions& options) {
  if (options.decimal.empty()) GW_RETURN_IF_ERROR(CheckPointsAreDecimal(*format, survey));
  const TextSummary& summary = survey.summary;
  const int64_t window = summary.Window(options.shuffle_window);
  if (format->StaysText()) GW_RETURN_IF_ERROR(CheckSample(format, survey, spec));
  if (window == summary.rows) {
    GW_ASSIGN_OR_RETURN(auto text, LineCursor(format).NextText(summary.rows));
    if (!options.trains || !format->StaysText()) return Materialize(*text, spec, summary.rows);
    text->hash = summary.fingerprint;
    return text;
  }
  Source stream =
      NewWindowedSource(summary, window, [format] { return std::make_unique<LineCursor>(format); });
  if (!options.shuffle || options.shuffle_window || !IsSorted(format, survey, spec, window))
    return stream;
  GW_RETURN_IF_ERROR(CheckFitsInMemory(summary));
  return Materialize(*stream, spec, summary.rows);
}

}  // namespace gradwire
