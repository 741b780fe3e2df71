#include "common/job/roster_file.h"

#include <cstdio>

#include "common/base/file.h"
#include "common/job/roster.h"

namespace gradwire {

absl::Status WriteRosterFile(const std::string& path, const wire::Roster& roster) {
  const std::string draft = path + ".new";
  GW_ASSIGN_OR_RETURN(const Descriptor file, CreateFile(draft));
  GW_RETURN_IF_ERROR(WriteAll(file.get(), roster.SerializeAsString(), draft));
  return std::rename(draft.c_str(), path.c_str()) == 0 ? absl::OkStatus()
                                                       : SystemError("cannot write " + path);
}

std::optional<wire::Roster> ReadRosterFile(const std::string& path) {
  wire::Roster roster;
  const bool valid =
      roster.ParseFromString(ReadFile(path).value_or("")) && ValidateRoster(roster).ok();
  return valid ? std::optional(roster) : std::nullopt;
}

}  // namespace gradwire
