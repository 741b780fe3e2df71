#include "trainer/data/criteo_header.h"

#include <algorithm>
#include <map>
#include <set>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "common/base/report.h"
#include "trainer/data/column_roles.h"
#include "trainer/data/log_header.h"
#include "trainer/data/record_format.h"
#include "trainer/data/text_reader.h"

namespace gradwire {
namespace criteo {
namespace {

Fields SplitAll(absl::string_view line) {
  Fields fields;
  Dialect{DelimiterOf(line), '.', SIZE_MAX}.Split(line, fields);
  return fields;
}

bool IsNumber(absl::string_view field) { return Dialect().Number(field).has_value(); }

bool IsHeader(const Fields& fields) {
  if (absl::EqualsIgnoreCase(fields[0], "label") || std::ranges::count(fields, "I1") > 0)
    return true;
  return std::set(fields.begin(), fields.end()).size() >= kFeatures &&
         std::ranges::none_of(fields, IsNumber);
}

Names UsualNames() {
  Names names;
  for (int feature = 0; feature < kFeatures; ++feature) names.push_back(FeatureName(feature));
  return names;
}

// Gives kIgnored for the fields that are not among `names`.
std::vector<int> RolesByName(const Fields& header, const Names& names) {
  std::map<std::string, int> features;
  for (size_t i = 0; i < names.size(); ++i) features.emplace(absl::AsciiStrToLower(names[i]), i);
  std::vector<int> roles;
  for (const absl::string_view name : header) {
    const auto found = features.find(absl::AsciiStrToLower(name));
    roles.push_back(found != features.end() ? found->second
                    : IsLabelName(name)     ? kLabel
                                            : kIgnored);
  }
  return roles;
}

int FeaturesIn(const std::vector<int>& roles) {
  return std::ranges::count_if(roles, [](int role) { return role >= 0; });
}

// Some files count from I0 and C0, or go on from C14, and so only seem to have the usual names.
bool HasUsualNames(const Fields& header) {
  const std::vector<int> roles = RolesByName(header, UsualNames());
  for (size_t i = 0; i < header.size(); ++i) {
    const absl::string_view name = header[i];
    if (roles[i] == kIgnored && name.size() > 1 && absl::StrContains("IiCc", name[0]) &&
        IsNumber(name.substr(1))) {
      return false;
    }
  }
  return 2 * FeaturesIn(roles) > kFeatures;
}

absl::StatusOr<std::vector<int>> RolesInOrder(const Fields& header, Names& known) {
  std::vector<int> roles(header.size(), kIgnored);
  std::vector<size_t> fields;
  // As pandas writes the rows' numbers.
  for (size_t i = header[0].empty(); i < header.size(); ++i) fields.push_back(i);
  auto label = std::ranges::find_if(fields, [&](size_t i) { return IsLabelName(header[i]); });
  if (label == fields.end() && fields.size() > kFeatures) label = fields.begin();
  if (label != fields.end()) {
    roles[*label] = kLabel;
    fields.erase(label);
  }
  if (fields.size() != kFeatures) {
    return Invalid("its header has ", Count(fields.size(), "name"), " beside any label, but ",
                   "Criteo's rows have ", kNumbers, " numbers and ", kCategories, " categories");
  }
  Names names;
  for (const size_t field : fields) {
    roles[field] = names.size();
    names.emplace_back(header[field]);
  }
  if (std::set(names.begin(), names.end()).size() == kFeatures) known = names;
  return roles;
}

absl::StatusOr<std::vector<int>> RolesOf(Fields header, bool labelled, Names& known) {
  if (header.size() > 1 && header.back().empty() && !header[header.size() - 2].empty())
    header.pop_back();
  const bool usual = HasUsualNames(header);
  if (!usual && known.empty()) return RolesInOrder(header, known);
  std::vector<int> roles = RolesByName(header, usual ? UsualNames() : known);
  // A label may have any name, if it is the only other field.
  if (labelled && header.size() == size_t(FeaturesIn(roles)) + 1)
    std::ranges::replace(roles, kIgnored, kLabel);
  std::set<int> seen;
  for (size_t i = 0; i < roles.size(); ++i) {
    if (roles[i] != kIgnored && !seen.insert(roles[i]).second)
      return Invalid("its header has two columns for '", Printable(header[i]), "'");
  }
  return roles;
}

}  // namespace

std::string FeatureName(int feature) {
  return feature < kNumbers ? absl::StrCat("I", feature + 1)
                            : absl::StrCat("C", feature - kNumbers + 1);
}

char DelimiterOf(absl::string_view line) {
  return absl::StrContains(line, '\t') ? '\t' : absl::StrContains(line, ';') ? ';' : ',';
}

// With no label, a row may be nothing but its separators.
bool HasFields(absl::string_view line) {
  const size_t first = line.find_first_not_of(" \t,;\x1a");
  if (first == line.npos) return SplitAll(line).size() == kFeatures;
  return line[first] != '#' ||
         (!absl::StrContains(line, ':') && SplitAll(line).size() >= kFeatures);
}

absl::StatusOr<FileLayout> FindLayout(const std::string& path, std::optional<bool> header,
                                      bool labelled, Names& known) {
  GW_ASSIGN_OR_RETURN(TextReader reader, TextReader::Open(path, TextReader::kLines));
  std::optional<FileLayout> rows;
  while (true) {
    GW_ASSIGN_OR_RETURN(const absl::string_view text, reader.Next());
    if (text.empty()) return rows.value_or(FileLayout{{.first_line = INT64_MAX}});
    if (!HasFields(text)) continue;
    const Fields fields = SplitAll(text);
    FileLayout layout{{.delimiter = DelimiterOf(text), .first_line = reader.line()}};
    const bool wide = 2 * fields.size() > kFeatures;
    if (wide && header.value_or(IsHeader(fields))) {
      const absl::StatusOr<std::vector<int>> roles = RolesOf(fields, labelled, known);
      if (!roles.ok()) return Annotate(roles.status(), absl::StrCat("line ", reader.line()));
      layout.roles = *roles;
      layout.dialect.header_text = std::string(text);
      return layout;
    }
    // Text with few fields is a title. With many it is one only if a header follows.
    const bool title = !fields[0].empty() && std::ranges::none_of(fields, IsNumber);
    if (title && !wide) continue;
    if (labelled || fields.size() > kFeatures) layout.roles.push_back(kLabel);
    for (int feature = 0; feature < kFeatures; ++feature) layout.roles.push_back(feature);
    if (!rows) rows = layout;
    if (!title) return *rows;
  }
}

}  // namespace criteo

CriteoLikeness CompareWithCriteo(absl::string_view line) {
  using criteo::kFeatures;
  const size_t count = std::ranges::count(line, criteo::DelimiterOf(line)) + 1;
  if (absl::StrContains(line, ':') || count >= 100) return {};
  const Fields fields = criteo::SplitAll(line);
  CriteoLikeness likeness{.usual_header = criteo::HasUsualNames(fields),
                          .width = count >= kFeatures && count <= kFeatures + 2,
                          .label = criteo::IsNumber(fields[0])};
  likeness.names_click = std::ranges::any_of(
      fields, [](absl::string_view name) { return IsClickName(name) && !IsLabelName(name); });
  likeness.cells = likeness.width;
  // The label and the rows' numbers may shift the fields by two.
  for (size_t i = 0; likeness.cells && i < fields.size(); ++i) {
    const bool number = fields[i].empty() || criteo::IsNumber(fields[i]);
    const bool category = std::ranges::all_of(fields[i], absl::ascii_isxdigit);
    likeness.cells = (i < criteo::kNumbers + 2 && number) || (i >= criteo::kNumbers && category);
  }
  return likeness;
}

}  // namespace gradwire
