// What a trainer leaves with partition 0 for the other trainers of a sync job, between two steps.

#pragma once

#include "trainer/client/parameter_store.h"

namespace gradwire {

absl::Status Post(ParameterStore& store, const wire::PostKey& key, std::string bytes);
// The result is empty if nothing has been posted.
absl::StatusOr<std::string> ReadPost(ParameterStore& store, const wire::PostKey& key);
// Waits for a post that is sure to come, unless the view ends.
absl::StatusOr<std::string> AwaitPost(ParameterStore& store, const wire::PostKey& key);

}  // namespace gradwire
