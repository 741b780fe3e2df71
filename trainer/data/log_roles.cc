#include "trainer/data/log_roles.h"

#include <algorithm>

#include "common/base/report.h"
#include "trainer/data/log_header.h"

namespace gradwire {
namespace {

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

absl::StatusOr<std::string> FindLabel(const LogFiles& log, const DataOptions& options,
                                      const v1::LogLayout& layout, const LogRoles& roles) {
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
    if (IsClickName(name) && !roles.ignored.contains(name) && !roles.kinds.contains(name))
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
                         LogRoles& roles) {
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

}  // namespace

std::string Spelling(const std::string& name, const ColumnNames& columns) {
  const std::optional<size_t> found = columns.Find(name).value_or(std::nullopt);
  return found && !name.empty() ? columns.all()[*found] : "";
}

bool IsIndex(const std::string& name) {
  return name.empty() || name == "Unnamed: 0" || name == "__index_level_0__";
}

absl::StatusOr<LogRoles> FindRoles(const LogFiles& log, const DataOptions& options,
                                   const v1::DataLayout& layout,
                                   absl::Span<const SampleSpec::Input> inputs, bool labelled) {
  const ColumnNames& columns = log.all_columns();
  LogRoles roles;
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

}  // namespace gradwire
