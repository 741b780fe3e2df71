#pragma once

#include "absl/types/span.h"
#include "common/tensor/host_memory.h"

namespace gradwire {

// Aligned memory that is used again and again at sizes that vary, and only ever grows.
class Scratch {
 public:
  // With any contents.
  absl::Status Resize(size_t count) {
    if (count > capacity_) {
      GW_ASSIGN_OR_RETURN(memory_, AllocateHost(count + count / 4));
      capacity_ = count + count / 4;
    }
    size_ = count;
    return absl::OkStatus();
  }

  float* data() const { return memory_.get(); }
  absl::Span<float> span() const { return {data(), size_}; }

 private:
  Floats memory_;
  size_t capacity_ = 0;
  size_t size_ = 0;
};

}  // namespace gradwire
