#pragma once

#include <cstdint>
#include <vector>

#include "absl/types/span.h"
#include "common/base/raw_vector.h"

namespace gradwire {

// A copy of the ids of one lookup, which may repeat. It finds the distinct ones once, when they are
// first needed, so the lookup and its gradient share that work. It is for one thread at a time.
class IdList {
 public:
  explicit IdList(absl::Span<const uint64_t> ids) : all_(ids.begin(), ids.end()) {}

  absl::Span<const uint64_t> all() const { return all_; }
  // They are in order of bucket, and within each in the order in which they first came.
  absl::Span<const uint64_t> Distinct();
  // Where each of `all()` is among the distinct ids.
  absl::Span<const uint32_t> Positions();

 private:
  void IndexOnce();

  const RawVector<uint64_t> all_;
  RawVector<uint64_t> distinct_;
  std::vector<uint32_t> positions_;
};

}  // namespace gradwire
