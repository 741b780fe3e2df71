// Which partition holds each block and bucket, as pservers come and go.

#pragma once

#include "common/job/roster.h"
#include "proto/plan.pb.h"

namespace gradwire {

// Sets the layout's owners to those of the plan, which has as many partitions.
void RecordOwners(const v1::Plan& plan, wire::Layout& layout);

// Places the plan's blocks and buckets as a valid layout with owners says. An error means that the
// layout is of another model.
absl::Status ApplyLayout(const wire::Layout& layout, v1::Plan& plan);

// Returns the layout for `pservers` that follows `old`, which is the plan's. All that the pservers
// that go have held moves, and from those that stay only what evens out the load of new ones.
wire::Layout Rebalance(const wire::Layout& old, const v1::Plan& plan, const Pservers& pservers);

}  // namespace gradwire
