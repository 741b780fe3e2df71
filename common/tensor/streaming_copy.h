#pragma once

#include <cstddef>

namespace gradwire {

// Copies as memcpy does, with stores that bypass the cache. That takes half the time if the
// destination is not in the cache, since it is then not read first.
void StreamingCopy(char* to, const char* from, size_t bytes);

}  // namespace gradwire
