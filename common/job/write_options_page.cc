// Rewrites the reference page of the job options in the checkout from which Bazel runs it.

#include <cstdlib>

#include "common/base/file.h"
#include "common/base/report.h"
#include "common/job/options_page.h"

namespace gradwire {
namespace {

absl::Status WritePage() {
  const char* checkout = std::getenv("BUILD_WORKSPACE_DIRECTORY");
  if (checkout == nullptr) return Invalid("start it as `", kOptionsPageCommand, "`");
  return WriteFileAtomically(absl::StrCat(checkout, "/", kOptionsPagePath), {OptionsPage()});
}

}  // namespace
}  // namespace gradwire

int main() { return gradwire::ReportOutcome("write_options_page", gradwire::WritePage()); }
