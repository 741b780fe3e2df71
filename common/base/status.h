// absl::Status reports whatever a peer, a file or a user can cause. GW_CHECK is for our own bugs.

#pragma once

#include <utility>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"

#define GW_RETURN_IF_ERROR(expression)                                            \
  do {                                                                            \
    if (absl::Status gw_status = (expression); !gw_status.ok()) return gw_status; \
  } while (false)

#define GW_JOIN_INNER(a, b) a##b
#define GW_JOIN(a, b) GW_JOIN_INNER(a, b)
#define GW_ASSIGN_OR_RETURN(target, expression)                                         \
  auto GW_JOIN(gw_result, __LINE__) = (expression);                                     \
  if (!GW_JOIN(gw_result, __LINE__).ok()) return GW_JOIN(gw_result, __LINE__).status(); \
  target = *std::move(GW_JOIN(gw_result, __LINE__))

#define GW_CHECK(condition) \
  ((condition) ? void() : ::gradwire::CheckFailed(#condition, __FILE__, __LINE__))

namespace gradwire {

[[noreturn]] void CheckFailed(const char* condition, const char* file, int line);

template <typename... Parts>
absl::Status Invalid(const Parts&... parts) {
  return absl::InvalidArgumentError(absl::StrCat(parts...));
}

template <typename... Parts>
absl::Status Refused(const Parts&... parts) {
  return absl::FailedPreconditionError(absl::StrCat(parts...));
}

template <typename... Parts>
absl::Status Exhausted(const Parts&... parts) {
  return absl::ResourceExhaustedError(absl::StrCat(parts...));
}

template <typename... Parts>
absl::Status TimedOut(const Parts&... parts) {
  return absl::DeadlineExceededError(absl::StrCat(parts...));
}

// "context: message", with the same code. OK stays OK.
absl::Status Annotate(const absl::Status& status, absl::string_view context);

// "context: the text of errno".
absl::Status SystemError(absl::string_view context);

}  // namespace gradwire
