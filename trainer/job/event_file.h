#pragma once

#include <string>
#include <vector>

#include "common/base/file.h"

namespace gradwire {

// A file of scalars that TensorBoard reads.
class EventFile {
 public:
  using Scalars = std::vector<std::pair<const char*, float>>;

  // A new file in the folder, which tells TensorBoard to drop what earlier ones have after `steps`.
  static absl::StatusOr<EventFile> Create(const std::string& folder, int64_t steps);

  absl::Status Write(int64_t step, const Scalars& scalars) const;

 private:
  // `body` has an Event's fields but for the time and the step.
  absl::Status WriteEvent(int64_t step, absl::string_view body) const;

  std::string path_;
  Descriptor file_;
};

}  // namespace gradwire
