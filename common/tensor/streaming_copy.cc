#include "common/tensor/streaming_copy.h"

#include <hwy/cache_control.h>

#include <algorithm>
#include <cstdint>
#include <cstring>

// Highway compiles this file once for each instruction set.
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "common/tensor/streaming_copy.cc"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace gradwire::HWY_NAMESPACE {
namespace hn = hwy::HWY_NAMESPACE;

// `to` is aligned to a cache line, and `bytes` is a number of whole lines.
void StreamLines(uint8_t* to, const uint8_t* from, size_t bytes) {
  const hn::CappedTag<uint8_t, 64> d;
  for (size_t i = 0; i < bytes; i += hn::Lanes(d)) hn::Stream(hn::LoadU(d, from + i), d, to + i);
  hwy::FlushStream();
}

}  // namespace gradwire::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace gradwire {

HWY_EXPORT(StreamLines);

void StreamingCopy(char* to, const char* from, size_t bytes) {
  constexpr size_t kLine = 64;
  const size_t head = std::min(bytes, -reinterpret_cast<uintptr_t>(to) % kLine);
  const size_t lines = (bytes - head) / kLine * kLine;
  std::memcpy(to, from, head);
  HWY_DYNAMIC_DISPATCH(StreamLines)
  (reinterpret_cast<uint8_t*>(to + head), reinterpret_cast<const uint8_t*>(from + head), lines);
  std::memcpy(to + head + lines, from + head + lines, bytes - head - lines);
}

}  // namespace gradwire
#endif
