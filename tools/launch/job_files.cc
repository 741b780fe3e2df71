#include "tools/launch/job_files.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <filesystem>
#include <sstream>

#include "absl/strings/str_split.h"
#include "common/plan/limits.h"

namespace gradwire {

absl::Status JobFiles::Write(AccessOptions& access) {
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
  for (const std::string& path : {together_, endpoints_, request_})
    unlink(written_.emplace_back(path).c_str());
  return absl::OkStatus();
}

absl::Status JobFiles::WriteEndpoints(const std::vector<std::string>& endpoints) const {
  if (endpoints.empty()) return absl::OkStatus();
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

bool JobFiles::HasEndpoints() const { return access(endpoints_.c_str(), F_OK) == 0; }

std::set<std::string> JobFiles::RunningProcesses() const {
  std::set<std::string> names;
  std::error_code ignored;
  for (const auto& file : std::filesystem::directory_iterator(folder_, ignored)) {
    if (file.path().extension() == ".pid") names.insert(file.path().stem());
  }
  return names;
}

absl::Status JobFiles::AskForSize(const SizeRequest& request) const {
  return WriteFileAtomically(request_, {absl::StrCat(request.trainers, " ", request.pservers, " ",
                                                     request.restarts, "\n")});
}

bool JobFiles::HasSizeRequest() const { return ::access(request_.c_str(), F_OK) == 0; }

std::optional<SizeRequest> JobFiles::ReadSizeRequest() const {
  struct stat file {};
  if (lstat(request_.c_str(), &file) != 0 || !S_ISREG(file.st_mode) ||
      (file.st_uid != geteuid() && file.st_uid != 0)) {
    return std::nullopt;
  }
  SizeRequest request;
  std::istringstream words(ReadFile(request_, 64).value_or(""));
  words >> request.trainers >> request.pservers >> request.restarts;
  const bool valid = words && request.trainers >= 0 && request.trainers <= kMaxTrainers &&
                     request.pservers >= 0 && request.pservers <= kMaxPservers;
  return valid ? request : SizeRequest();
}

void JobFiles::RemoveSizeRequest() const { unlink(request_.c_str()); }

absl::StatusOr<std::vector<std::string>> FindJob(const std::string& run_dir, JobPosition job,
                                                 AccessOptions& access) {
  if (run_dir.empty()) {
    GW_RETURN_IF_ERROR(job.ReadEndpoints());
    return job.endpoints.value_or(std::vector<std::string>());
  }
  if (job.endpoints) return Invalid("give --endpoints or --run_dir, not both");
  absl::StatusOr<std::vector<std::string>> endpoints = JobFiles(run_dir).Read(access);
  GW_RETURN_IF_ERROR(Annotate(endpoints.status(), "--run_dir"));
  return endpoints;
}

}  // namespace gradwire
