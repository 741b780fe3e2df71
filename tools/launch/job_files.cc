#include "tools/launch/job_files.h"

#include <fcntl.h>
#include <unistd.h>

#include "absl/strings/str_split.h"

namespace gradwire {

absl::Status JobFiles::Write(const std::vector<std::string>& endpoints, AccessOptions& access) {
  if (access.token_file.empty() && !access.insecure) {
    GW_RETURN_IF_ERROR(CheckWritable(token_));
    // A new file, so that nobody has it open and its mode is this one.
    unlink(token_.c_str());
    const Descriptor file(open(token_.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0600));
    if (!file.valid()) return SystemError("cannot create " + token_);
    written_.push_back(access.token_file = token_);
    GW_RETURN_IF_ERROR(WriteAll(file.get(), NewToken() + "\n", token_));
  }
  written_.push_back(heartbeat_);
  GW_RETURN_IF_ERROR(CreateFile(heartbeat_).status());
  if (endpoints.empty()) return absl::OkStatus();
  unlink(written_.emplace_back(together_).c_str());
  written_.push_back(endpoints_);
  return WriteFileAtomically(endpoints_, {absl::StrJoin(endpoints, ","), "\n"});
}

void JobFiles::Remove() {
  for (const std::string& path : std::exchange(written_, {})) unlink(path.c_str());
}

absl::StatusOr<std::vector<std::string>> JobFiles::Read(AccessOptions& access) const {
  const absl::StatusOr<std::string> text = ReadFile(endpoints_, 1 << 20);
  GW_RETURN_IF_ERROR(Annotate(text.status(), "no job with pservers is running there"));
  if (access.token_file.empty() && ::access(token_.c_str(), F_OK) == 0) access.token_file = token_;
  return std::vector<std::string>(absl::StrSplit(*text, absl::ByAnyChar(",\n"), absl::SkipEmpty()));
}

}  // namespace gradwire
