#include <algorithm>
#include <unordered_map>

#include "common/base/fingerprint.h"
#include "common/base/report.h"
#include "trainer/data/text_reader.h"
#include "trainer/data/text_sources.h"
#include "trainer/data/windows.h"

namespace gradwire {
namespace {

constexpr char kUnknown[] = "<unk>";

struct Corpus {
  TextFileSet files;
  std::unordered_map<std::string, int32_t> ids;
  // The words before a label.
  int64_t context = 0;
  // The last words are a row too, whose label is unknown.
  bool open_ended = false;
};

struct WordWindow : DataSource {
  int64_t size() const override { return std::max<int64_t>(0, ids.size() - context); }
  std::optional<uint64_t> fingerprint() const override {
    return Fingerprint(AsBytes(absl::MakeSpan(ids)));
  }
  absl::Status Read(int64_t row, Sample& sample) const override {
    std::copy_n(ids.begin() + row, context, sample.ids[0].begin());
    sample.label = ids[row + context];
    return absl::OkStatus();
  }

  int64_t context = 0;
  std::vector<int32_t> ids;
};

class WordCursor : public Cursor {
 public:
  explicit WordCursor(std::shared_ptr<const Corpus> corpus)
      : corpus_(std::move(corpus)), files_(corpus_->files) {}

  absl::StatusOr<Source> Next(int64_t rows) override {
    auto window = std::make_shared<WordWindow>();
    window->context = corpus_->context;
    window->ids = overlap_;
    while (window->size() < rows) {
      GW_ASSIGN_OR_RETURN(const absl::string_view word, files_.Next());
      if (word.empty() && (!corpus_->open_ended || std::exchange(ended_, true))) return window;
      const auto found = corpus_->ids.find(std::string(word));
      window->ids.push_back(found == corpus_->ids.end() ? 0 : found->second);
    }
    overlap_.assign(window->ids.begin() + rows, window->ids.end());
    return window;
  }

 private:
  const std::shared_ptr<const Corpus> corpus_;
  TextFiles files_;
  std::vector<int32_t> overlap_;
  bool ended_ = false;
};

template <typename Visit>
absl::Status ForEachWord(const TextFileSet& set, Visit visit) {
  TextFiles files(set);
  while (true) {
    GW_ASSIGN_OR_RETURN(const absl::string_view word, files.Next());
    if (word.empty()) return absl::OkStatus();
    visit(word);
  }
}

}  // namespace

absl::StatusOr<Source> OpenWords(const std::vector<std::string>& paths, const SampleSpec& spec,
                                 const DataOptions& options) {
  const std::vector<std::string>& vocabulary = spec.inputs[0].vocabulary;
  if (spec.inputs.size() != 1 || spec.label != SampleSpec::kClass) {
    return Invalid("running text suits only a model with one input, and cross entropy");
  }
  const auto corpus = std::make_shared<Corpus>(Corpus{{paths, TextReader::kWords}});
  corpus->context = spec.inputs[0].size();
  corpus->open_ended = !spec.labelled;
  for (size_t i = 0; i < vocabulary.size(); ++i) corpus->ids.emplace(vocabulary[i], i);

  TextSummary summary{ListSome(paths), corpus->open_ended - corpus->context, 1};
  GW_RETURN_IF_ERROR(ForEachWord(corpus->files, [&](absl::string_view word) {
    ++summary.rows;
    summary.bytes += word.size() + 1;
    summary.fingerprint = Fingerprint(word, summary.fingerprint);
  }));
  if (summary.rows < 1) {
    return Invalid(summary.name, ": it needs at least ", corpus->context + spec.labelled, " words");
  }
  if (const int64_t window = summary.Window(options.shuffle_window); window < summary.rows) {
    return NewWindowedSource(std::move(summary), window,
                             [corpus] { return std::make_unique<WordCursor>(corpus); });
  }
  return WordCursor(corpus).Next(summary.rows);
}

absl::StatusOr<std::vector<std::string>> CountVocabulary(const std::vector<std::string>& paths,
                                                         int64_t size) {
  // Past this many distinct words the rarest so far are forgotten, which bounds the memory.
  const size_t max_distinct = std::max<size_t>(1 << 22, 4 * size);
  std::unordered_map<std::string, int64_t> counts;
  GW_RETURN_IF_ERROR(ForEachWord({paths, TextReader::kWords}, [&](absl::string_view word) {
    if (word != kUnknown) ++counts[std::string(word)];
    if (counts.size() <= max_distinct) return;
    for (int64_t rare = 1; counts.size() > max_distinct / 2; rare *= 2) {
      std::erase_if(counts, [=](const auto& entry) { return entry.second <= rare; });
    }
  }));
  if (counts.empty()) return Invalid(ListSome(paths), ": it has no words");
  std::vector<std::pair<int64_t, std::string>> ranked;
  ranked.reserve(counts.size());
  for (const auto& [word, count] : counts) ranked.emplace_back(-count, word);
  std::sort(ranked.begin(), ranked.end());
  ranked.resize(std::min<size_t>(ranked.size(), size - 1));
  std::vector<std::string> vocabulary = {kUnknown};
  for (auto& [rank, word] : ranked) vocabulary.push_back(std::move(word));
  return vocabulary;
}

}  // namespace gradwire
