#pragma once

#include <string>
#include <vector>

#include "absl/types/span.h"
#include "common/base/status.h"

namespace gradwire {

// A family of decoders. Whatever the bytes, `run` must return, with no crash.
struct FuzzTarget {
  const char* name;
  // Takes them as a file in `folder`, and uses all that it reads.
  absl::Status (*run)(absl::string_view bytes, const std::string& folder);
  // Inputs that it accepts.
  std::vector<std::string> (*seeds)(const std::string& folder);
};

absl::Span<const FuzzTarget> FuzzTargets();

}  // namespace gradwire
