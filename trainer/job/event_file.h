#pragma once

#include <string>
#include <vector>

#include "common/base/file.h"

namespace gradwire {

namespace tensorboard {
class Event;
}  // namespace tensorboard

// A file of scalars that TensorBoard reads.
class EventFile {
 public:
  using Scalars = std::vector<std::pair<const char*, float>>;

  // Makes a new file in the folder, which tells TensorBoard to drop what earlier files have after
  // `steps`.
  static absl::StatusOr<EventFile> Create(const std::string& folder, int64_t steps);

  absl::Status Write(int64_t step, const Scalars& scalars) const;

 private:
  // Stamps the event with the step and the time, and appends it.
  absl::Status WriteEvent(int64_t step, tensorboard::Event event) const;

  std::string path_;
  Descriptor file_;
};

}  // namespace gradwire
