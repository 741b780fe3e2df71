#include "common/base/flags.h"

#include <algorithm>
#include <numeric>

#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "common/base/report.h"

namespace gradwire {
namespace {

size_t EditDistance(absl::string_view a, absl::string_view b) {
  std::vector<size_t> row(b.size() + 1);
  std::iota(row.begin(), row.end(), 0);
  for (const char c : a) {
    size_t diagonal = row[0]++;
    for (size_t j = 1; j <= b.size(); ++j) {
      const size_t best = std::min({row[j] + 1, row[j - 1] + 1, diagonal + (c != b[j - 1])});
      diagonal = std::exchange(row[j], best);
    }
  }
  return row.back();
}

// "  --name    text", with the text wrapped in a column of its own.
std::string HelpEntry(const std::string& name, const std::string& text) {
  constexpr size_t kIndent = 21, kWidth = 100;
  std::string entry, line = "  --" + name;
  for (absl::string_view word : absl::StrSplit(text, ' ')) {
    if (line.size() + 1 + word.size() > kWidth) entry += std::exchange(line, "") + "\n";
    line.resize(std::max(line.size(), kIndent), ' ');
    absl::StrAppend(&line, " ", word);
  }
  return entry + line;
}

}  // namespace

void FlagSet::Add(const std::string& name, std::vector<int64_t>* values, std::string help) {
  const auto read = [values](absl::string_view text) {
    values->clear();
    for (const absl::string_view part : absl::StrSplit(text, ',', absl::SkipEmpty())) {
      if (!Read(part, &values->emplace_back())) return false;
    }
    return true;
  };
  AddFlag({name, std::move(help), absl::StrJoin(*values, ","), "whole numbers with commas between",
           read});
}

void FlagSet::AddFlag(Flag flag) {
  GW_CHECK(Find(flag.name) == nullptr);
  flag.section = section_;
  flags_.push_back(std::move(flag));
}

const FlagSet::Flag* FlagSet::Find(absl::string_view name) const {
  for (const Flag& flag : flags_) {
    if (flag.name == name) return &flag;
  }
  return nullptr;
}

bool FlagSet::Has(absl::string_view name) const {
  return std::any_of(given_.begin(), given_.end(), [&](const Given& g) { return g.name == name; });
}

absl::Status FlagSet::UnknownFlag(const std::string& name) const {
  std::string hint;
  size_t best = std::min<size_t>(3, name.size() / 2 + 1);
  for (const Flag& flag : flags_) {
    const size_t distance = EditDistance(name, flag.name);
    if (distance < best ||
        (hint.empty() && name.size() > 3 && absl::StrContains(flag.name, name))) {
      best = std::min(best, distance);
      hint = "; did you mean --" + flag.name + "?";
    }
  }
  return Invalid("unknown flag --", name, hint);
}

absl::Status FlagSet::Read(absl::Span<const std::string> arguments) {
  for (size_t i = 0; i < arguments.size(); ++i) {
    absl::string_view argument = arguments[i];
    if (argument == "--" && command_ != nullptr) {
      command_->assign(arguments.begin() + i + 1, arguments.end());
      return command_->empty() ? Invalid("no command follows --") : absl::OkStatus();
    }
    if (!absl::ConsumePrefix(&argument, "--") || argument.empty()) {
      return Invalid("unexpected argument '", arguments[i], "'; flags look like --name=value",
                     command_ != nullptr ? ", and a command goes after --" : "");
    }
    const size_t equals = argument.find('=');
    std::string name(argument.substr(0, equals));
    std::replace(name.begin(), name.end(), '-', '_');
    std::optional<std::string> value;
    if (equals != argument.npos) value.emplace(argument.substr(equals + 1));

    const Flag* flag = Find(name);
    if (flag == nullptr && !value && absl::StartsWith(name, "no")) {
      flag = Find(name.substr(2));
      if (flag != nullptr && flag->expected != kExpectedBool) flag = nullptr;
      value = "false";
    }
    if (flag == nullptr) return UnknownFlag(name);
    if (!value && flag->expected == kExpectedBool) value = "true";
    if (!value) {
      if (i + 1 == arguments.size() || absl::StartsWith(arguments[i + 1], "--")) {
        return Invalid("--", name, " needs ", flag->expected);
      }
      value = arguments[++i];
    }
    if (!flag->read(*value)) {
      return Invalid("--", name, " needs ", flag->expected, ", not '", *value, "'");
    }
    given_.push_back({flag->section, flag->name, *value});
  }
  return absl::OkStatus();
}

std::optional<int> FlagSet::Parse(absl::Span<const std::string> arguments,
                                  const std::function<absl::Status()>& validate) {
  for (const std::string& argument : arguments) {
    if (argument == "--") break;
    if (argument == "--help" || argument == "-h") {
      Print(Help());
      return 0;
    }
  }
  absl::Status status = Read(arguments);
  if (status.ok()) status = validate();
  if (status.ok()) return std::nullopt;
  ReportOutcome(program_, status);
  Log(absl::StrCat("Run `", program_, " --help` for the flags."));
  return kExitUsage;
}

std::string FlagSet::Help() const {
  std::string help = usage_, section;
  for (const Flag& flag : flags_) {
    if (flag.section != section) absl::StrAppend(&help, "\n\n", section = flag.section, ":");
    const std::string suffix = flag.default_text.empty() ? "" : " [" + flag.default_text + "]";
    absl::StrAppend(&help, "\n", HelpEntry(flag.name, flag.help + suffix));
  }
  return help;
}

absl::Status CheckRange(absl::string_view flag, int64_t value, int64_t min, int64_t max) {
  if (value < min) return Invalid("--", flag, " must be at least ", min, ", not ", value);
  if (value > max) return Invalid("--", flag, " must be at most ", max, ", not ", value);
  return absl::OkStatus();
}

absl::StatusOr<int64_t> ParseBytes(absl::string_view flag, absl::string_view text, int64_t min) {
  absl::string_view digits = text;
  double unit = 1, power = 1, number = 0;
  for (const char* name : {"KB", "MB", "GB", "TB"}) {
    power *= 1024;
    if (!absl::EndsWithIgnoreCase(text, name)) continue;
    digits.remove_suffix(2);
    unit = power;
  }
  if (absl::SimpleAtod(digits, &number) && number * unit >= min && number * unit < 0x1p62) {
    return number * unit;
  }
  return Invalid("--", flag, " needs ", Count(min, "byte"),
                 " or more, such as 4096, 4KB or 256MB, not '", text, "'");
}

absl::Status CheckChoice(absl::string_view flag, absl::string_view value,
                         absl::Span<const absl::string_view> choices) {
  if (std::find(choices.begin(), choices.end(), value) != choices.end()) return absl::OkStatus();
  return Invalid("--", flag, "=", value, " is not supported; use ", absl::StrJoin(choices, " or "));
}

}  // namespace gradwire
