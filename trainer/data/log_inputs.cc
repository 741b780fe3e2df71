#include <algorithm>
#include <cstring>

#include "trainer/data/log.h"
#include "trainer/data/log_roles.h"

namespace gradwire {
namespace {

constexpr size_t kMaxFields = 2000;

absl::Status AddSample(const LogFiles& log, const Names& names, std::vector<FieldGuess>& guesses) {
  std::optional<size_t> file;
  std::vector<std::optional<size_t>> positions(names.size());
  for (const SampledRow& row : log.survey().sample) {
    for (size_t i = 0; file != row.file && i < names.size(); ++i) {
      GW_ASSIGN_OR_RETURN(positions[i], log.columns(row.file).Find(names[i]));
    }
    file = row.file;
    // A bad row is named when it is parsed.
    const absl::StatusOr<Cells> cells = log.Split(row.line());
    for (size_t i = 0; cells.ok() && i < names.size(); ++i) {
      if (const std::optional<size_t> position = positions[i])
        guesses[i].Add((*cells)[*position], log.DialectOf(row.file)->decimal);
    }
  }
  return absl::OkStatus();
}

absl::StatusOr<std::vector<SampleSpec::Input>> GuessInputs(
    const LogFiles& log, const DataOptions& options, const v1::DataLayout& layout,
    absl::Span<const SampleSpec::Input> known) {
  GW_ASSIGN_OR_RETURN(LogRoles roles, FindRoles(log, options, layout, known, true));
  for (const SampleSpec::Input& input : known)
    roles.ignored.insert(Spelling(input.name, log.all_columns()));
  Names names;
  for (const std::string& name : log.all_columns().all()) {
    if (roles.IsField(name) && !IsIndex(name)) names.push_back(name);
  }
  if (names.size() + known.size() > kMaxFields)
    return Invalid("it has more than the ", kMaxFields, " fields that a model may have");
  std::ranges::sort(names, [](auto& a, auto& b) { return strverscmp(a.c_str(), b.c_str()) < 0; });
  std::vector<FieldGuess> guesses(names.begin(), names.end());
  GW_RETURN_IF_ERROR(AddSample(log, names, guesses));
  const bool saw_all = std::ssize(log.survey().sample) == log.survey().summary.rows;
  std::vector<SampleSpec::Input> inputs;
  for (size_t i = 0; i < names.size(); ++i) {
    if (roles.kinds.contains(names[i])) {
      inputs.push_back(guesses[i].InputOf(roles.kinds[names[i]]->kind));
    } else if (guesses[i].has_values() || !saw_all) {
      inputs.push_back(guesses[i].InputOf(guesses[i].Kind()));
    }
  }
  return inputs;
}

}  // namespace

absl::StatusOr<std::vector<SampleSpec::Input>> LogInputs(
    const LogFiles& log, const DataOptions& options, const v1::DataLayout& layout,
    absl::Span<const SampleSpec::Input> known) {
  auto inputs = GuessInputs(log, options, layout, known);
  if (!inputs.ok()) return Annotate(inputs.status(), log.survey().summary.name);
  return inputs;
}

}  // namespace gradwire
