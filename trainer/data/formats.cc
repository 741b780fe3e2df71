#include "trainer/data/formats.h"

#include <algorithm>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "common/base/report.h"
#include "trainer/data/record_format.h"
#include "trainer/data/text_reader.h"

namespace gradwire {
namespace {

// What a line has, as words before any comment.
struct Words {
  explicit Words(absl::string_view line) {
    absl::string_view rest = line;
    for (absl::string_view word = NextWord(rest); !word.empty(); word = NextWord(rest), ++count) {
      const size_t colon = word.find(':');
      const absl::string_view name = word.substr(0, colon);
      has_cells |= name.find_first_of(",;|\x01") != name.npos;
      if (colon == word.npos) {
        all_pairs &= count == 0;
        continue;
      }
      // So RecBole's header, with names such as user_id:token, is no row of slots.
      all_pairs &= colon + 1 == word.size() || !absl::ascii_isalpha(word[colon + 1]);
      const bool numbered = name == "qid" || std::ranges::all_of(name, absl::ascii_isdigit);
      if (format != kSlots) format = numbered && word.rfind(':') == colon ? kLibsvm : kSlots;
    }
    has_cells |= !all_pairs && absl::StrContains(line, '\t');
  }

  int count = 0;
  // What the words with a colon suggest, if there are any.
  std::string format;
  // Every word but the first has a colon.
  bool all_pairs = true;
  bool has_cells = false;
};

// The first flag that only a log has, or null.
const char* LogFlagOf(const DataOptions& options) {
  return !options.id_columns.empty()       ? "id_columns"
         : !options.number_columns.empty() ? "number_columns"
         : !options.list_columns.empty()   ? "list_columns"
         : !options.weight_column.empty()  ? "weight_column"
                                           : nullptr;
}

}  // namespace

absl::StatusOr<std::string> FindFormat(const Paths& paths, const DataOptions& options) {
  constexpr int kLines = 64;
  if (!options.format.empty()) return options.format;
  const TextFileSet set(paths, TextReader::kLines);
  TextFiles files(set);
  bool may_be_criteo = LogFlagOf(options) == nullptr && options.label_column.empty();
  bool has_cells = false;
  // The lines that have as many fields as Criteo's rows.
  int criteo_rows = 0, other_rows = 0;
  // That of the first line with a malformed pair, whose reader can say what is wrong with it.
  std::string doubtful;
  for (int i = 0; i < kLines; ++i) {
    GW_ASSIGN_OR_RETURN(const absl::string_view line, files.Next());
    if (line.empty() && i == 0) return Invalid(ListSome(paths), ": it is empty");
    const CriteoLikeness criteo = may_be_criteo ? CompareWithCriteo(line) : CriteoLikeness();
    if (criteo.usual_header || (criteo.width && criteo.label && !has_cells)) return kCriteo;
    may_be_criteo &= !criteo.names_click;
    criteo_rows += criteo.cells;
    other_rows += criteo.width && !criteo.cells;
    const Words words(line);
    has_cells |= words.has_cells;
    if (!has_cells && words.all_pairs && !words.format.empty()) return words.format;
    if (doubtful.empty()) doubtful = words.format;
  }
  // A title and a header of other names may stand above Criteo's rows.
  if (criteo_rows > 0 && other_rows <= std::min(2, criteo_rows + 1)) return kCriteo;
  if (has_cells || !options.separator.empty()) return kCsv;
  if (!doubtful.empty()) return doubtful;
  return Invalid(paths[0],
                 ": it is neither CSV, libsvm (label id:value ...), Criteo's TSV (40 fields) nor "
                 "slots (name:value ...), which a model with lists of ids needs");
}

absl::Status CheckSameIds(const std::string& flag, const std::string& trained) {
  if (flag.empty() || trained.empty() || (flag == kCsv) == (trained == kCsv))
    return absl::OkStatus();
  return Invalid("--format=", flag, " would give other ids than the model's ", trained,
                 ", since only a log's ids are hashed");
}

absl::Status CheckFlagsFit(const std::string& format, const DataOptions& options) {
  const char* unused = format == kCsv ? nullptr : LogFlagOf(options);
  if (unused != nullptr && format.empty())
    return Invalid("--", unused, " is for a log, and a model such as logistic or deepfm");
  if (format.empty()) return absl::OkStatus();
  if (format != kSlots && !options.dense_slots.empty()) unused = "dense_slots";
  if (format != kSlots && format != kCsv && !options.label_column.empty()) unused = "label_column";
  if (format == kLibsvm && !options.ignore_columns.empty()) unused = "ignore_columns";
  if (format != kCriteo && format != kCsv && options.header) unused = "header";
  return unused ? Invalid("--", unused, " means nothing for ", format, " data") : absl::OkStatus();
}

}  // namespace gradwire
