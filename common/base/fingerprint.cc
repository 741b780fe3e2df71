#include "common/base/fingerprint.h"

#include <xxhash.h>
// It picks the widest instructions at run time, and gives the same values.
#if defined(__x86_64__) && __has_include(<xxh_x86dispatch.h>)
#include <xxh_x86dispatch.h>
#endif

#include "absl/strings/str_cat.h"

namespace gradwire {

uint64_t Fingerprint(absl::string_view bytes, uint64_t seed) {
  return XXH3_64bits_withSeed(bytes.data(), bytes.size(), seed);
}

std::string ToHex(uint64_t fingerprint) {
  return absl::StrCat(absl::Hex(fingerprint, absl::kZeroPad16));
}

}  // namespace gradwire
