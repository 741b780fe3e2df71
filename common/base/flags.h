// Command lines. Abseil's own registry is one for the whole process and exits with status 1, so it
// can neither give each subcommand its flags nor leave a user's program its own; its value parsers
// are used here.

#pragma once

#include <functional>
#include <optional>
#include <string>
#include <type_traits>
#include <vector>

#include "absl/flags/marshalling.h"
#include "absl/strings/str_join.h"
#include "absl/types/span.h"
#include "common/base/status.h"

namespace gradwire {

inline constexpr absl::string_view kExpectedBool = "true or false";

// What a value of this type looks like, for errors.
template <typename T>
absl::string_view Expected() {
  if (std::is_same_v<T, bool>) return kExpectedBool;
  if (std::is_unsigned_v<T>) return "a whole number from 0";
  if (std::is_integral_v<T>) return "a whole number";
  if (std::is_floating_point_v<T>) return "a number";
  if (std::is_same_v<T, absl::Duration>) return "a duration with its unit, such as 30s";
  return "a value";
}

// Takes `--name=value`, `--name value`, and `--name` or `--noname` for a bool. A dash in a name
// counts as an underscore. The last of repeated flags wins.
class FlagSet {
 public:
  struct Given {
    std::string section;
    std::string name;
    std::string value;
  };

  // `usage` heads the help text.
  FlagSet(std::string program, std::string usage)
      : program_(std::move(program)), usage_(std::move(usage)) {}

  // The heading of the flags that are added next.
  void BeginSection(std::string title) { section_ = std::move(title); }

  // `*value` is the default, and must outlive the set.
  template <typename T>
  void Add(const std::string& name, T* value, std::string help) {
    AddFlag({name, std::move(help), absl::UnparseFlag<T>(*value), Expected<T>(),
             [value](absl::string_view text) { return Read(text, value); }});
  }
  template <typename T>
  void Add(const std::string& name, std::optional<T>* value, std::string help) {
    AddFlag({name, std::move(help), value->has_value() ? absl::UnparseFlag<T>(**value) : "",
             Expected<T>(),
             [value](absl::string_view text) { return Read(text, &value->emplace()); }});
  }
  // Separated by commas.
  void Add(const std::string& name, std::vector<int64_t>* values, std::string help);

  // Lets the command line end in `-- COMMAND...`.
  void AcceptCommand(std::vector<std::string>* command) { command_ = command; }

  // Reads the arguments, then calls `validate`. If the program should not go on, because it was
  // asked for help or the command line is wrong, this says so and returns the exit status.
  std::optional<int> Parse(absl::Span<const std::string> arguments,
                           const std::function<absl::Status()>& validate);

  // The same with no output, no help and no validation.
  absl::Status Read(absl::Span<const std::string> arguments);

  const std::vector<Given>& given() const { return given_; }
  bool Has(absl::string_view name) const;
  std::string Help() const;

 private:
  struct Flag {
    std::string name;
    std::string help;
    std::string default_text;
    absl::string_view expected;
    std::function<bool(absl::string_view)> read;
    std::string section;
  };

  template <typename T>
  static bool Read(absl::string_view text, T* value) {
    std::string ignored;
    return absl::ParseFlag<T>(text, value, &ignored);
  }

  void AddFlag(Flag flag);
  const Flag* Find(absl::string_view name) const;
  absl::Status UnknownFlag(const std::string& name) const;

  std::string program_;
  std::string usage_;
  std::string section_ = "Flags";
  std::vector<Flag> flags_;
  std::vector<Given> given_;
  std::vector<std::string>* command_ = nullptr;
};

// Checks of a value, whose errors name `--flag`.
absl::Status CheckRange(absl::string_view flag, int64_t value, int64_t min, int64_t max);
absl::Status CheckChoice(absl::string_view flag, absl::string_view value,
                         absl::Span<const absl::string_view> choices);
// A number of bytes, with KB, MB, GB or TB as powers of 1024.
absl::StatusOr<int64_t> ParseBytes(absl::string_view flag, absl::string_view text, int64_t min);

}  // namespace gradwire
