#pragma once

#include "absl/types/span.h"
#include "common/base/status.h"
#include "proto/program.pb.h"

namespace gradwire {

absl::Status ValidateInitializer(const v1::Parameter& parameter, int64_t count);

absl::Status SetValues(absl::Span<const float> values, v1::Parameter& parameter);

// Writes the initial values of a valid parameter.
void Initialize(const v1::Parameter& parameter, uint64_t seed, absl::Span<float> values);

}  // namespace gradwire
