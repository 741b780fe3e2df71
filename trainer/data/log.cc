#include "trainer/data/log.h"

#include <algorithm>
#include <cstring>
#include <set>

#include "absl/strings/str_join.h"
#include "common/base/report.h"
#include "trainer/data/field_guess.h"
#include "trainer/data/log_header.h"

namespace gradwire {
namespace {

constexpr size_t kMaxFields = 2000;

struct KindFlag {
  FieldKind kind;
  Names DataOptions::*columns;
  const char* flag;
  const char* noun;
};

constexpr KindFlag kKindFlags[] = {
    {FieldKind::kIds, &DataOptions::id_columns, "--id_columns", "ids"},
    {FieldKind::kList, &DataOptions::list_columns, "--list_columns", "lists"},
    {FieldKind::kNumber, &DataOptions::number_columns, "--number_columns", "numbers"}};

// What the flags and the model's record say of the columns, by the names that this log gives them.
struct Roles {
  bool IsField(const std::string& name) const {
    return name != label && name != weight && !ignored.contains(name);
  }

  // Both may be empty.
  std::string label;
  std::string weight;
  std::set<std::string> ignored;
  std::map<std::string, const KindFlag*> kinds;
};

absl::Status NoSuchColumn(absl::string_view flag, const std::string& name,
                          const ColumnNames& columns) {
  return Invalid(flag, ": '", Printable(name), "' is none of its columns, which are ",
                 ListSome(columns.all()));
}

absl::StatusOr<std::string> Resolve(absl::string_view flag, const std::string& name,
                                    const ColumnNames& columns) {
  if (std::optional<std::string> found = columns.Resolve(name)) return *std::move(found);
  return NoSuchColumn(flag, name, columns);
}

// This log's spelling of a name that a model has, or else nothing.
std::string Spelling(const std::string& name, const ColumnNames& columns) {
  const std::optional<size_t> found = columns.Find(name).value_or(std::nullopt);
  return found && !name.empty() ? columns.all()[*found] : "";
}

absl::StatusOr<std::string> FindLabel(const LogFiles& log, const DataOptions& options,
                                      const v1::LogLayout& layout, const Roles& roles) {
  const ColumnNames& columns = log.all_columns();
  if (options.label_column.size() > 1) return Invalid("--label_column: a log has one label");
  if (!options.label_column.empty())
    return Resolve("--label_column", options.label_column[0], columns);
  if (!layout.label().empty()) {
    if (std::string same = Spelling(layout.label(), columns); !same.empty()) return same;
    return Invalid("it has no column for the label, which was '", Printable(layout.label()),
                   "' in training; see --label_column");
  }
  Names usual;
  for (const std::string& name : columns.all()) {
    if (IsClickName(name) && roles.IsField(name) && !roles.kinds.contains(name))
      usual.push_back(name);
  }
  if (usual.size() == 1) return usual[0];
  if (!usual.empty())
    return Invalid("each of ", ListSome(usual), " may be the label; say which with --label_column");
  if (log.DialectOf(0)->names.empty()) {
    return Invalid("it is CSV with no header; say which column has the label, as with ",
                   "--label_column=0, or see --format");
  }
  return Invalid("none of its columns, ", ListSome(columns.all()),
                 ", is named label or click; say which has the label with --label_column");
}

absl::Status FindIgnored(const ColumnNames& columns, const DataOptions& options,
                         const v1::DataLayout& layout, absl::Span<const SampleSpec::Input> inputs,
                         Roles& roles) {
  for (const std::string& name : layout.ignored_names()) {
    const std::string own = Spelling(name, columns);
    if (!roles.kinds.contains(own)) roles.ignored.insert(own.empty() ? name : own);
  }
  for (const std::string& name : options.ignore_columns) {
    const bool known = std::ranges::count(inputs, name, &SampleSpec::Input::name) > 0 ||
                       std::ranges::count(layout.ignored_names(), name) > 0;
    const std::optional<std::string> own = columns.Resolve(name);
    if (!own && !known) return NoSuchColumn("--ignore_columns", name, columns);
    roles.ignored.insert(own.value_or(name));
  }
  return absl::OkStatus();
}

absl::StatusOr<Roles> FindRoles(const LogFiles& log, const DataOptions& options,
                                const v1::DataLayout& layout,
                                absl::Span<const SampleSpec::Input> inputs, bool labelled) {
  const ColumnNames& columns = log.all_columns();
  Roles roles;
  for (const KindFlag& flag : kKindFlags) {
    for (const std::string& flagged : options.*flag.columns) {
      // A field of the model may be absent.
      const bool known = std::ranges::count(inputs, flagged, &SampleSpec::Input::name) > 0;
      if (known && !columns.Resolve(flagged)) continue;
      GW_ASSIGN_OR_RETURN(const std::string name, Resolve(flag.flag, flagged, columns));
      if (const auto [entry, fresh] = roles.kinds.emplace(name, &flag); entry->second != &flag)
        return Invalid(flag.flag, " and ", entry->second->flag, " both name '", name, "'");
    }
  }
  GW_RETURN_IF_ERROR(FindIgnored(columns, options, layout, inputs, roles));
  if (!labelled) return roles;
  // Only the training data may have been sampled, so later data need not have its weights.
  roles.weight = Spelling(layout.log().weight(), columns);
  if (!options.weight_column.empty() && options.weight_column != layout.log().weight()) {
    GW_ASSIGN_OR_RETURN(roles.weight, Resolve("--weight_column", options.weight_column, columns));
  }
  GW_ASSIGN_OR_RETURN(roles.label, FindLabel(log, options, layout.log(), roles));
  for (const std::string& name : {roles.label, roles.weight}) {
    if (roles.kinds.contains(name) || roles.label == roles.weight)
      return Invalid("the flags give the column '", Printable(name), "' two meanings");
    roles.ignored.erase(name);
  }
  return roles;
}

// As pandas, R and Arrow write the rows' numbers.
bool IsIndex(const std::string& name) {
  return name.empty() || name == "Unnamed: 0" || name == "__index_level_0__";
}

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
  GW_ASSIGN_OR_RETURN(Roles roles, FindRoles(log, options, layout, known, true));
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

absl::Status CheckKinds(const Roles& roles, const SampleSpec& spec, const ColumnNames& columns) {
  for (const SampleSpec::Input& input : spec.inputs) {
    const std::string name = Spelling(input.name, columns);
    if (!name.empty() && (name == roles.label || name == roles.weight))
      return Invalid("the column '", Printable(name), "' is one of the model's inputs");
    const auto flagged = roles.kinds.find(name);
    if (flagged == roles.kinds.end() || flagged->second->kind == KindOf(input)) continue;
    return Invalid(flagged->second->flag, " names '", Printable(name),
                   "', which the model takes as ", kKindFlags[static_cast<int>(KindOf(input))].noun,
                   "; that needs a new model");
  }
  return absl::OkStatus();
}

absl::StatusOr<RowEncoder::Columns> Locate(const ColumnNames& columns, const Roles& roles,
                                           const SampleSpec& spec, const Reading& reading) {
  RowEncoder::Columns found;
  // A file with nothing in it has no rows.
  if (columns.all().empty()) return found;
  const auto& trained = reading.layout.log().columns();
  const std::set<absl::string_view> needed(trained.begin(), trained.end());
  Names lacking;
  for (const SampleSpec::Input& input : spec.inputs) {
    std::optional<size_t>& column = found.inputs.emplace_back();
    if (roles.ignored.contains(input.name)) continue;
    GW_ASSIGN_OR_RETURN(column, columns.Find(input.name));
    if (column && roles.ignored.contains(columns.all()[*column])) {
      column.reset();
    } else if (!column && !reading.fields_may_be_absent &&
               (needed.empty() || needed.contains(input.name))) {
      lacking.push_back(input.name);
    }
  }
  if (!lacking.empty()) {
    return Invalid("it has no column for ", ListSome(lacking), ", which the model takes, but only ",
                   ListSome(columns.all()), "; one that --ignore_columns names counts as empty");
  }
  for (const auto& [name, column] :
       {std::pair(roles.label, &found.label), std::pair(roles.weight, &found.weight)}) {
    if (name.empty()) continue;
    GW_ASSIGN_OR_RETURN(*column, columns.Find(name));
    if (!*column) return Invalid("it has no column '", Printable(name), "', as other files do");
  }
  return found;
}

// Says what each column is taken for, and records that for later data.
void Record(const ColumnNames& columns, const Roles& roles, const SampleSpec& spec,
            Reading& reading) {
  const auto say = [&](const std::string& role, const Names& names) {
    const auto print = [](std::string* out, const std::string& name) { *out += Printable(name); };
    if (!names.empty()) reading.notes.push_back(role + ": " + absl::StrJoin(names, ", ", print));
  };
  std::map<std::string, const SampleSpec::Input*> inputs;
  Names absent, unused;
  for (const SampleSpec::Input& input : spec.inputs) {
    const std::string name = Spelling(input.name, columns);
    if (name.empty() || !roles.IsField(name)) {
      absent.push_back(input.name);
    } else {
      inputs[name] = &input;
    }
  }
  v1::LogLayout& layout = *reading.layout.mutable_log() = {};
  std::map<FieldKind, Names> by_kind;
  for (const std::string& name : columns.all()) {
    const auto input = inputs.find(name);
    layout.add_columns(input == inputs.end() ? name : input->second->name);
    if (input != inputs.end()) {
      by_kind[KindOf(*input->second)].push_back(name);
    } else if (name != roles.label && name != roles.weight && !IsIndex(name)) {
      unused.push_back(name);
    }
  }
  layout.set_label(roles.label);
  layout.set_weight(roles.weight);
  reading.layout.mutable_ignored_names()->Assign(roles.ignored.begin(), roles.ignored.end());
  say("the label (--label_column)", {roles.label});
  if (!roles.weight.empty()) say("the weight (--weight_column)", {roles.weight});
  for (const KindFlag& flag : kKindFlags)
    say(absl::StrCat(flag.noun, " (", flag.flag, ")"), by_kind[flag.kind]);
  say("left out", unused);
  say("absent, and so empty", absent);
}

}  // namespace

absl::StatusOr<std::vector<SampleSpec::Input>> LogInputs(
    const LogFiles& log, const DataOptions& options, const v1::DataLayout& layout,
    absl::Span<const SampleSpec::Input> known) {
  auto inputs = GuessInputs(log, options, layout, known);
  if (!inputs.ok()) return Annotate(inputs.status(), log.survey().summary.name);
  return inputs;
}

absl::StatusOr<Source> OpenLog(const std::shared_ptr<LogFiles>& log, const SampleSpec& spec,
                               const DataOptions& options, Reading& reading) {
  const std::string& name = log->survey().summary.name;
  const absl::StatusOr<Roles> roles =
      FindRoles(*log, options, reading.layout, spec.inputs, spec.labelled);
  if (!roles.ok()) return Annotate(roles.status(), name);
  GW_RETURN_IF_ERROR(Annotate(CheckKinds(*roles, spec, log->all_columns()), name));
  std::vector<RowEncoder::Columns> columns;
  for (const std::string& path : log->files.paths()) {
    const auto found = Locate(log->columns(columns.size()), *roles, spec, reading);
    if (!found.ok()) return Annotate(found.status(), path);
    columns.push_back(*found);
  }
  log->Bind(spec, columns);
  if (options.trains) Record(log->all_columns(), *roles, spec, reading);
  return OpenLines(log, log->survey(), spec, options);
}

}  // namespace gradwire
