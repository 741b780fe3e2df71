// The hash of a job's state: its weights, rows, admission counts and optimizer state.

#pragma once

#include "common/plan/page.h"

namespace gradwire {

// Returns what one page of a Partition's snapshot adds to the hash. The hash is the sum over all
// pages, modulo 2^64. Each element and each row adds a term of its own, so the sum depends neither
// on where they lie nor on how they are cut into blocks and pages.
uint64_t HashOfPage(const Page& page);

}  // namespace gradwire
