#include "common/transport/release.h"

#include "absl/strings/match.h"
#include "common/base/version.h"

namespace gradwire {

absl::Status CheckSameRelease(absl::string_view client, absl::string_view server) {
  if (client == server) return absl::OkStatus();
  return Refused("the caller is Gradwire ", client, ", but the process it called is Gradwire ",
                 server, "; a job's processes must be upgraded together");
}

absl::Status CheckNotFirstReleaseClient(absl::string_view method) {
  const bool is_first = absl::StartsWith(method, "/gradwire.v1.ParameterServer/") ||
                        absl::StartsWith(method, "/gradwire.v1.Collective/");
  return is_first ? CheckSameRelease("0.1.0", kVersion) : absl::OkStatus();
}

absl::Status CheckNotFirstReleaseServer(absl::string_view reply) {
  // A plain gRPC server begins with HTTP/2's SETTINGS frame. After three bytes of length, that has
  // the type 4, no flags, and the stream 0.
  constexpr absl::string_view kSettings("\4\0\0\0\0\0", 6);
  if (!absl::StartsWith(absl::ClippedSubstr(reply, 3), kSettings)) return absl::OkStatus();
  return CheckSameRelease(kVersion, "0.1.0, or some other gRPC server");
}

}  // namespace gradwire
