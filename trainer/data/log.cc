#include "trainer/data/log.h"

#include <algorithm>

#include "absl/strings/str_join.h"
#include "common/base/report.h"
#include "trainer/data/log_roles.h"

namespace gradwire {
namespace {

absl::Status CheckKinds(const LogRoles& roles, const SampleSpec& spec, const ColumnNames& columns) {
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

// `optional` has the inputs whose columns the file may lack.
absl::StatusOr<RowEncoder::Columns> Locate(const ColumnNames& columns, const LogRoles& roles,
                                           const SampleSpec& spec,
                                           const std::set<std::string>& optional) {
  RowEncoder::Columns found;
  // A file with nothing in it has no rows.
  if (columns.all().empty()) return found;
  Names lacking;
  for (const SampleSpec::Input& input : spec.inputs) {
    std::optional<size_t>& column = found.inputs.emplace_back();
    if (roles.ignored.contains(input.name)) continue;
    GW_ASSIGN_OR_RETURN(column, columns.Find(input.name));
    if (column && roles.ignored.contains(columns.all()[*column])) {
      column.reset();
    } else if (!column && !optional.contains(input.name)) {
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

// A training's files may differ in their columns, as those of several days do. The next day's may
// lack any, but not all that the model knows.
std::set<std::string> OptionalInputs(const ColumnNames& all, const SampleSpec& spec,
                                     const DataOptions& options, const Reading& reading) {
  const auto is_there = [&](const SampleSpec::Input& input) {
    return !Spelling(input.name, all).empty();
  };
  const auto is_known = [&](const SampleSpec::Input& input) {
    return is_there(input) && NeedsColumn(reading.layout, input.name);
  };
  const bool next_day = reading.fields_may_be_absent && std::ranges::any_of(spec.inputs, is_known);
  std::set<std::string> optional;
  for (const SampleSpec::Input& input : spec.inputs) {
    if (next_day || (options.trains && is_there(input)) || !NeedsColumn(reading.layout, input.name))
      optional.insert(input.name);
  }
  return optional;
}

// Says what each column is taken for, and records that for later data.
void Record(const ColumnNames& columns, const LogRoles& roles, const SampleSpec& spec,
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
  if (const std::string& weight = reading.layout.log().weight();
      roles.weight.empty() && !weight.empty())
    say("the rows have no weights, since this column is absent", {weight});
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

bool NeedsColumn(const v1::DataLayout& layout, const std::string& input) {
  const auto& trained = layout.log().columns();
  return std::ranges::count(layout.ignored_names(), input) == 0 &&
         (trained.empty() || std::ranges::find(trained, input) != trained.end());
}

absl::StatusOr<Source> OpenLog(const std::shared_ptr<LogFiles>& log, const SampleSpec& spec,
                               const DataOptions& options, Reading& reading) {
  const std::string& name = log->survey().summary.name;
  const absl::StatusOr<LogRoles> roles =
      FindRoles(*log, options, reading.layout, spec.inputs, spec.labelled);
  if (!roles.ok()) return Annotate(roles.status(), name);
  GW_RETURN_IF_ERROR(Annotate(CheckKinds(*roles, spec, log->all_columns()), name));
  const std::set<std::string> optional = OptionalInputs(log->all_columns(), spec, options, reading);
  std::vector<RowEncoder::Columns> columns;
  std::set<std::string> partial;
  for (const std::string& path : log->files.paths()) {
    const auto found = Locate(log->columns(columns.size()), *roles, spec, optional);
    if (!found.ok()) return Annotate(found.status(), path);
    for (size_t i = 0; i < found->inputs.size(); ++i) {
      const std::string own = Spelling(spec.inputs[i].name, log->all_columns());
      if (!found->inputs[i] && !own.empty() && roles->IsField(own)) partial.insert(own);
    }
    columns.push_back(*found);
  }
  log->Bind(spec, columns);
  if (options.trains) Record(log->all_columns(), *roles, spec, reading);
  if (!partial.empty())
    reading.notes.push_back("empty in the files that lack them: " +
                            ListSome({partial.begin(), partial.end()}));
  return OpenLines(log, log->survey(), spec, options);
}

}  // namespace gradwire
