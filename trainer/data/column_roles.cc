#include "trainer/data/column_roles.h"

#include <algorithm>
#include <array>
#include <map>
#include <numeric>
#include <set>
#include <unordered_map>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/strip.h"
#include "common/base/report.h"

namespace gradwire {
namespace {

using Positions = ColumnRoles::Positions;

constexpr int64_t kAbsent = -1, kRepeated = -2;

int64_t ValuesIn(const SampleSpec& spec) {
  int64_t values = 0;
  for (const SampleSpec::Input& input : spec.inputs) values += input.size();
  return values;
}

Positions AllOf(int64_t count) {
  Positions all(count);
  std::iota(all.begin(), all.end(), 0);
  return all;
}

Positions Without(Positions positions, const Positions& others) {
  const std::set<int64_t> dropped(others.begin(), others.end());
  std::erase_if(positions, [&](int64_t position) { return dropped.contains(position); });
  return positions;
}

// Gives `roles` the order of `known`, whose columns `from` are this table's columns `to`.
Positions Translate(const Positions& roles, const Positions& from, const Positions& to) {
  Positions translated;
  for (const int64_t column : roles) {
    const auto found = std::ranges::lower_bound(from, column);
    if (found != from.end() && *found == column) translated.push_back(to[found - from.begin()]);
  }
  return translated;
}

// "user" for "user_3", "user3" and "user[3]".
absl::string_view Stem(absl::string_view name) {
  name = absl::StripSuffix(name, "]");
  const size_t end = name.find_last_not_of("0123456789") + 1;
  if (end == name.size() || end == 0) return "";
  return name.substr(0, absl::StrContains("_.[ -", name[end - 1]) ? end - 1 : end);
}

// 3 for "user_3".
int64_t NumberIn(absl::string_view name) {
  name = absl::StripSuffix(name, "]");
  int64_t number = 0;
  return absl::SimpleAtoi(name.substr(name.find_last_not_of("0123456789") + 1), &number) ? number
                                                                                         : 0;
}

class Matcher {
 public:
  Matcher(const TableShape& table, const SampleSpec& spec, const DataOptions& options)
      : spec_(spec), options_(options), names_(table.names), roles_{table.columns, table.names} {
    for (size_t i = 0; i < names_.size(); ++i) {
      for (auto [map, key] :
           {std::pair{&exact_, names_[i]}, {&folded_, absl::AsciiStrToLower(names_[i])}}) {
        if (const auto [entry, fresh] = map->emplace(key, i); !fresh) entry->second = kRepeated;
      }
    }
  }

  absl::StatusOr<ColumnRoles> ByKnownNames(const ColumnRoles& known) {
    const bool same = names_ == known.names;
    Names lacking;
    for (const int64_t column : known.values) {
      const std::string& name = known.names[column];
      roles_.values.push_back(same ? column : Find(name));
      if (roles_.values.back() == kRepeated)
        return Invalid("several columns are named '", Printable(name), "'");
      if (roles_.values.back() == kAbsent) lacking.push_back(name);
    }
    if (!lacking.empty()) {
      return Invalid("it has no column for ", ListSome(lacking), ", which the model was trained ",
                     "with; --ignore_layout takes columns of other names by their position");
    }
    if (std::ssize(std::set(roles_.values.begin(), roles_.values.end())) != ValuesIn(spec_))
      return Invalid("the model was trained with several columns of one name; keep their order");
    kept_ = Without(AllOf(roles_.count), roles_.values);
    for (const std::string& name : options_.ignore_columns) {
      if (const auto column = FindFlagged(name); column.ok() && !IsKept(*column))
        return Invalid("--ignore_columns names ", roles_.Describe(*column), ", a model's input");
    }
    if (!spec_.labelled) return roles_;
    GW_RETURN_IF_ERROR(FindKnownLabels(known));
    return roles_;
  }

  absl::Status DropIgnored() {
    GW_ASSIGN_OR_RETURN(Positions ignored, FindAll("--ignore_columns", options_.ignore_columns));
    // As pandas and R write the rows' numbers.
    if (!names_.empty() && (names_[0].empty() || names_[0] == "Unnamed: 0")) ignored.push_back(0);
    kept_ = Without(AllOf(roles_.count), ignored);
    return absl::OkStatus();
  }

  // The table may lack the known one's ignored columns, and its labels if none are needed. Returns
  // nothing if it has none of those widths, or if its header says otherwise.
  absl::StatusOr<std::optional<ColumnRoles>> ByKnownPositions(const ColumnRoles& known) {
    const Positions all = AllOf(known.count), unlabelled = Without(all, known.labels);
    const Positions ignored = Without(unlabelled, known.values);
    std::set<Positions> fitting;
    for (const Positions& form : {all, unlabelled}) {
      if (spec_.labelled && form != all) continue;
      const Positions bare = Without(form, ignored);
      if (bare.size() == kept_.size()) fitting.insert(bare);
      if (form.size() == kept_.size() && std::ssize(kept_) == roles_.count) fitting.insert(form);
    }
    if (fitting.size() > 1) {
      return Invalid("with ", Count(kept_.size(), "column"), " it may lack either the label or ",
                     "what training ignored; say which it has with --label_column or "
                     "--ignore_columns");
    }
    if (fitting.empty()) return std::nullopt;
    ColumnRoles roles = roles_;
    roles.values = Translate(known.values, *fitting.begin(), kept_);
    roles.labels = Translate(known.labels, *fitting.begin(), kept_);
    roles.basis = ColumnRoles::kModelsRecord;
    if (names_.empty()) return roles;
    GW_ASSIGN_OR_RETURN(const Positions named, FindNamedLabel());
    const bool agrees =
        named.empty() ? spec_.labelled || roles.labels.empty() : named == roles.labels;
    return agrees && NamedInputs().empty() ? std::optional(roles) : std::nullopt;
  }

  absl::StatusOr<ColumnRoles> ByFlagsAndHeader(Reading::History history,
                                               const std::optional<ColumnRoles>& known) {
    const int64_t extra = kept_.size() - ValuesIn(spec_);
    if (extra != spec_.label_size() && (extra != 0 || spec_.labelled)) {
      return Invalid("it has ", Count(kept_.size(), "column"),
                     std::ssize(kept_) == roles_.count ? "" : " that are not ignored",
                     ", but the model takes ", Count(ValuesIn(spec_), "value"), " and ",
                     Count(spec_.label_size(), "label"),
                     extra > spec_.label_size() ? "; see --ignore_columns" : "");
    }
    GW_RETURN_IF_ERROR(extra > 0 ? FindLabels() : CheckHasNoLabel());
    kept_ = Without(kept_, roles_.labels);
    std::map<size_t, Positions> named = NamedInputs();
    // A model with no record has taken an input's columns in the order that they had.
    if (history != Reading::kUnrecorded) {
      for (auto& [input, columns] : named) {
        std::ranges::stable_sort(columns, {}, [this](int64_t i) { return NumberIn(names_[i]); });
      }
    }
    const Positions rest = Unnamed();
    auto next = rest.begin();
    for (size_t i = 0; i < spec_.inputs.size(); ++i) {
      if (named.contains(i)) {
        roles_.values.insert(roles_.values.end(), named.at(i).begin(), named.at(i).end());
      } else {
        roles_.values.insert(roles_.values.end(), next, next + spec_.inputs[i].size());
        next += spec_.inputs[i].size();
      }
    }
    if (history == Reading::kUnrecorded && roles_.values != kept_) {
      return Invalid("its header names the model's inputs in another order than the model has ",
                     "them, and the model does not record how it was trained; --ignore_layout ",
                     "goes by the names, and a file with no header by position");
    }
    if (known && named.empty()) {
      Positions sorted = known->values;
      std::ranges::sort(sorted);
      roles_.values = Translate(known->values, sorted, kept_);
    }
    return roles_;
  }

 private:
  bool IsKept(int64_t column) const { return std::ranges::binary_search(kept_, column); }

  // A position, kAbsent or kRepeated. Case matters only where it tells columns apart.
  int64_t Find(const std::string& name) const {
    if (const auto found = exact_.find(name); found != exact_.end()) return found->second;
    const auto found = folded_.find(absl::AsciiStrToLower(name));
    return found == folded_.end() ? kAbsent : found->second;
  }

  // By its name or its position.
  absl::StatusOr<int64_t> FindFlagged(const std::string& wanted) const {
    const int64_t count = roles_.count;
    int64_t column = Find(wanted);
    if (column == kRepeated) return Invalid("several columns are named '", wanted, "'");
    if (column != kAbsent) return column;
    if (absl::SimpleAtoi(wanted, &column) && column >= -count && column < count)
      return column < 0 ? column + count : column;
    return Invalid("'", wanted, "' is none of its ", Count(count, "column"), ", which are ",
                   names_.empty() ? "" : ListSome(names_) + ", or ", "0 to ", count - 1);
  }

  absl::StatusOr<Positions> FindAll(absl::string_view flag, const Names& wanted) const {
    Positions columns;
    for (const std::string& name : wanted) {
      const absl::StatusOr<int64_t> column = FindFlagged(name);
      if (!column.ok()) return Annotate(column.status(), flag);
      columns.push_back(*column);
    }
    return columns;
  }

  // The kept columns that the header gives to inputs, by input: one of the input's own name, or as
  // many as it takes of that name with a number.
  std::map<size_t, Positions> NamedInputs() const {
    if (names_.empty()) return {};
    std::unordered_map<std::string, Positions> by_stem;
    for (const int64_t column : kept_)
      by_stem[absl::AsciiStrToLower(Stem(names_[column]))].push_back(column);
    std::map<size_t, Positions> named;
    std::set<int64_t> taken;
    for (size_t i = 0; i < spec_.inputs.size(); ++i) {
      const SampleSpec::Input& input = spec_.inputs[i];
      const Positions columns = input.size() == 1 ? Positions{Find(input.name)}
                                                  : by_stem[absl::AsciiStrToLower(input.name)];
      const auto is_free = [&](int64_t column) {
        return IsKept(column) && !taken.contains(column);
      };
      if (std::ssize(columns) != input.size() || !std::ranges::all_of(columns, is_free)) continue;
      taken.insert(columns.begin(), columns.end());
      named[i] = columns;
    }
    return named;
  }

  Positions Unnamed() const {
    Positions named;
    for (const auto& [input, columns] : NamedInputs())
      named.insert(named.end(), columns.begin(), columns.end());
    return Without(kept_, named);
  }

  // The kept column that has a label's usual name, or none.
  absl::StatusOr<Positions> FindNamedLabel() const {
    if (names_.empty() || spec_.label_size() != 1) return Positions();
    Positions labels, classes;
    for (const int64_t column : Unnamed()) {
      if (IsLabelName(names_[column]))
        (absl::EqualsIgnoreCase(names_[column], "class") ? classes : labels).push_back(column);
    }
    // A class is often a mere feature.
    if (labels.empty() && spec_.label != SampleSpec::kNumbers) labels = classes;
    if (labels.size() < 2) return labels;
    return Invalid("both ", roles_.Describe(labels[0]), " and ", roles_.Describe(labels[1]),
                   " may be the label; say which with --label_column");
  }

  absl::Status FindFlaggedLabels() {
    GW_ASSIGN_OR_RETURN(roles_.labels, FindAll("--label_column", options_.label_column));
    if (std::ssize(roles_.labels) != spec_.label_size()) {
      return Invalid("--label_column names ", Count(roles_.labels.size(), "column"),
                     ", but the loss takes ", spec_.label_size());
    }
    if (Without(kept_, roles_.labels).size() + roles_.labels.size() == kept_.size())
      return absl::OkStatus();
    return Invalid("--label_column repeats a column, or names one that is ignored or an input");
  }

  absl::Status FindKnownLabels(const ColumnRoles& known) {
    if (!options_.label_column.empty()) return FindFlaggedLabels();
    const bool same = names_ == known.names;
    Names wanted;
    for (const int64_t column : known.labels) {
      wanted.push_back(known.names[column]);
      const int64_t found = same ? column : Find(wanted.back());
      if (IsKept(found)) roles_.labels.push_back(found);
    }
    if (std::ssize(roles_.labels) == spec_.label_size()) return absl::OkStatus();
    // What training ignored is no label, whatever its name.
    Positions seen;
    for (const std::string& name : known.names) seen.push_back(Find(name));
    kept_ = Without(kept_, seen);
    GW_ASSIGN_OR_RETURN(roles_.labels, FindNamedLabel());
    if (!roles_.labels.empty()) return absl::OkStatus();
    return Invalid("it has no column for the label, which was ", ListSome(wanted),
                   " in training; see --label_column");
  }

  absl::Status FindLabels() {
    if (!options_.label_column.empty()) return FindFlaggedLabels();
    GW_ASSIGN_OR_RETURN(roles_.labels, FindNamedLabel());
    if (!roles_.labels.empty()) return absl::OkStatus();
    const Positions rest = Unnamed();
    roles_.labels.assign(rest.end() - spec_.label_size(), rest.end());
    if (rest.size() == roles_.labels.size()) return absl::OkStatus();
    // Beside an x and other features, y is a coordinate.
    if (spec_.labelled && Find("y") == rest.back() && (Find("x") == kAbsent || rest.size() == 2))
      return absl::OkStatus();
    roles_.basis = ColumnRoles::kGuess;
    if (names_.empty()) return absl::OkStatus();
    if (!spec_.labelled) {
      return Invalid("it has ", Count(spec_.label_size(), "column"), " more than the model ",
                     "takes; say which with --ignore_columns or --label_column");
    }
    if (spec_.label != SampleSpec::kNumbers) return absl::OkStatus();
    return Invalid("any of its columns, ", ListSome(names_),
                   ", may be the label; say which with --label_column");
  }

  // A table of the right width for no labels may have a label and lack an input.
  absl::Status CheckHasNoLabel() const {
    Positions labels;
    for (const std::string& name : options_.label_column) labels.push_back(Find(name));
    if (labels.empty()) labels = FindNamedLabel().value_or(Positions());
    if (labels.empty() || !IsKept(labels[0])) return absl::OkStatus();
    return Invalid("beside the label in ", roles_.Describe(labels[0]), " it has ",
                   Count(kept_.size() - 1, "column"), ", but the model takes ", kept_.size());
  }

  const SampleSpec& spec_;
  const DataOptions& options_;
  const Names& names_;
  std::unordered_map<std::string, int64_t> exact_, folded_;
  // In order, the columns that may still get a role.
  Positions kept_;
  ColumnRoles roles_;
};

}  // namespace

bool IsLabelName(absl::string_view name) {
  return std::ranges::any_of(
      std::array{"label", "labels", "target", "targets", "class"},
      [name](const char* usual) { return absl::EqualsIgnoreCase(name, usual); });
}

absl::StatusOr<std::optional<ColumnRoles>> ColumnRoles::Of(const v1::DataLayout& layout,
                                                           const SampleSpec& spec) {
  if (!layout.has_table()) return std::nullopt;
  const v1::TableLayout& table = layout.table();
  ColumnRoles roles{table.columns(),
                    {table.names().begin(), table.names().end()},
                    {table.values().begin(), table.values().end()},
                    {table.labels().begin(), table.labels().end()}};
  Positions all(table.ignored().begin(), table.ignored().end());
  all.insert(all.end(), roles.labels.begin(), roles.labels.end());
  absl::Status unfit =
      Invalid("the model's record of its columns does not fit its inputs; see --ignore_layout");
  if (roles.count != std::ssize(all) + ValuesIn(spec)) return unfit;
  if (roles.values.empty()) roles.values = Without(AllOf(roles.count), all);
  all.insert(all.end(), roles.values.begin(), roles.values.end());
  std::ranges::sort(all);
  if (all != AllOf(roles.count) || (!roles.names.empty() && roles.names.size() != all.size()))
    return unfit;
  // Another loss or head may take another number of labels.
  if (std::ssize(roles.labels) != spec.label_size()) roles.labels.clear();
  return roles;
}

void ColumnRoles::RecordIn(v1::DataLayout& layout) const {
  if (names.empty() && !layout.table().names().empty()) return;
  v1::TableLayout& table = *layout.mutable_table() = {};
  table.set_columns(count);
  table.mutable_names()->Assign(names.begin(), names.end());
  table.mutable_labels()->Add(labels.begin(), labels.end());
  for (const int64_t column : Without(Without(AllOf(count), values), labels))
    table.add_ignored(column);
  if (!std::ranges::is_sorted(values)) table.mutable_values()->Add(values.begin(), values.end());
}

std::string ColumnRoles::Describe(int64_t column) const {
  return absl::StrCat("column ", column + 1,
                      names.empty() ? "" : " ('" + Printable(names[column]) + "')");
}

absl::StatusOr<ColumnRoles> MatchColumns(const TableShape& table, const SampleSpec& spec,
                                         const DataOptions& options, Reading::History history,
                                         const std::optional<ColumnRoles>& known) {
  Matcher matcher(table, spec, options);
  if (known && !known->names.empty() && !table.names.empty()) return matcher.ByKnownNames(*known);
  GW_RETURN_IF_ERROR(matcher.DropIgnored());
  if (known && !known->labels.empty() && options.label_column.empty()) {
    GW_ASSIGN_OR_RETURN(const std::optional<ColumnRoles> roles, matcher.ByKnownPositions(*known));
    if (roles) return *roles;
  }
  return matcher.ByFlagsAndHeader(history, known);
}

}  // namespace gradwire
