#include "common/base/report.h"

#include <unistd.h>

#include <atomic>
#include <cerrno>

#include "absl/strings/escaping.h"
#include "absl/strings/match.h"
#include "absl/strings/str_format.h"
#include "absl/strings/strip.h"
#include "common/base/file.h"
#include "common/base/outcome.h"

namespace gradwire {
namespace {

std::atomic<int> output_error = 0;

}  // namespace

void Print(absl::string_view line) {
  if (!WriteAll(STDOUT_FILENO, absl::StrCat(line, "\n"), "standard output").ok())
    NoteOutputError(errno);
}

void NoteOutputError(int error) {
  if (int none = 0; error != EPIPE) output_error.compare_exchange_strong(none, error);
}

absl::Status StandardOutputStatus() {
  errno = output_error;
  return errno == 0 ? absl::OkStatus() : SystemError("cannot write standard output");
}

void Log(absl::string_view line) {
  WriteAll(STDERR_FILENO, absl::StrCat(line, "\n"), "standard error").IgnoreError();
}

std::string ErrorLine(absl::string_view program, const absl::Status& status) {
  return absl::StrCat(program, ": error: ", status.message());
}

int ReportOutcome(absl::string_view program, const absl::Status& status) {
  if (status.ok()) return 0;
  if (const char* file = std::getenv(kEchoFileVariable);
      file != nullptr && OutcomeOf(status) == Outcome::kPeerFailed) {
    CreateFile(file).IgnoreError();
  }
  Log(ErrorLine(program, status));
  return kExitFailure;
}

std::string FormatBytes(double bytes) {
  if (bytes < 1e3) return absl::StrFormat("%.0f B", bytes);
  if (bytes < 1e6) return absl::StrFormat("%.1f kB", bytes / 1e3);
  if (bytes < 1e9) return absl::StrFormat("%.1f MB", bytes / 1e6);
  return absl::StrFormat("%.1f GB", bytes / 1e9);
}

std::string Count(int64_t count, absl::string_view noun) {
  return absl::StrCat(count, " ", noun, count == 1 ? "" : "s");
}

std::string ListSome(const std::vector<std::string>& names) {
  constexpr size_t kShown = 6;
  std::string text;
  for (size_t i = 0; i < names.size() && i < kShown; ++i) {
    absl::StrAppend(&text, i > 0 ? ", " : "", Printable(names[i]));
  }
  if (names.size() > kShown) absl::StrAppend(&text, " and ", names.size() - kShown, " more");
  return text;
}

std::string Printable(absl::string_view text) {
  constexpr size_t kMaxLength = 600;
  std::string printable;
  for (const char c : text.substr(0, kMaxLength)) {
    if (absl::ascii_iscntrl(c)) {
      printable += absl::CHexEscape(std::string(1, c));
    } else {
      printable += c;
    }
  }
  return text.size() > kMaxLength ? printable + "..." : printable;
}

}  // namespace gradwire
