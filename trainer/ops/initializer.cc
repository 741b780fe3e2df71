#include "trainer/ops/initializer.h"

#include <algorithm>
#include <cmath>

#include "common/base/fingerprint.h"
#include "common/tensor/random_fill.h"

namespace gradwire {

absl::Status ValidateInitializer(const v1::Parameter& parameter, int64_t count) {
  if (parameter.initializer_case() == v1::Parameter::INITIALIZER_NOT_SET) {
    return Invalid("it needs an initializer: uniform, constant or values");
  }
  const auto& data = parameter.values().data();
  if (parameter.has_values() && data.size() != count) {
    return Invalid("it has ", count, " elements but ", data.size(), " initial values");
  }
  const auto finite = [](float value) { return std::isfinite(value); };
  if (!finite(parameter.uniform()) || !finite(parameter.constant()) ||
      !std::all_of(data.begin(), data.end(), finite)) {
    return Invalid("its initializer is not finite");
  }
  return parameter.uniform() < 0 ? Invalid("uniform is negative") : absl::OkStatus();
}

absl::Status SetValues(absl::Span<const float> values, v1::Parameter& parameter) {
  if (values.size() > INT32_MAX) {
    return Exhausted("tensor ", parameter.name(), " has more than 2^31 stored values");
  }
  parameter.mutable_values()->mutable_data()->Assign(values.begin(), values.end());
  return absl::OkStatus();
}

void Initialize(const v1::Parameter& parameter, uint64_t seed, absl::Span<float> values) {
  if (parameter.has_uniform()) {
    FillUniform(Fingerprint(parameter.name(), seed), parameter.uniform(), values);
  } else if (parameter.has_values()) {
    std::copy_n(parameter.values().data().begin(), values.size(), values.begin());
  } else {
    std::fill(values.begin(), values.end(), parameter.constant());
  }
}

}  // namespace gradwire
