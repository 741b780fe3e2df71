// How Gradwire's programs speak to people.

#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "common/base/status.h"

namespace gradwire {

inline constexpr int kExitFailure = 1;
inline constexpr int kExitUsage = 2;
// A script cannot rewind, so it exits with this to be started again. It is sysexits' EX_TEMPFAIL.
inline constexpr int kExitRestart = 75;

// A launcher names a file in this variable. A process that only repeats another's failure makes
// that file before it says so, and the launcher then shows the cause and not the echo.
inline constexpr char kEchoFileVariable[] = "GRADWIRE_ECHO_FILE";

// Write one line with one call, so that the lines of threads and processes do not mix. `Print` goes
// to standard output and `Log` to standard error.
void Print(absl::string_view line);
void Log(absl::string_view line);

// Notes that a write to standard output has failed with this errno. Print does so itself. A reader
// that has gone, as `head` does, is no failure.
void NoteOutputError(int error);
// The first failure that was noted.
absl::Status StandardOutputStatus();

// "program: error: message".
std::string ErrorLine(absl::string_view program, const absl::Status& status);

// Logs the ErrorLine unless `status` is OK, and returns the exit status.
int ReportOutcome(absl::string_view program, const absl::Status& status);

// "301.1 MB", in powers of 1000.
std::string FormatBytes(double bytes);

// "1 block", "2 blocks".
std::string Count(int64_t count, absl::string_view noun);

// "a, b, c and 7 more", with each name made Printable.
std::string ListSome(const std::vector<std::string>& names);

// A peer's text, cut short and with its control characters escaped.
std::string Printable(absl::string_view text);

}  // namespace gradwire
