// One partition's share of a checkpoint, whatever cluster and block size wrote it.

#pragma once

#include "common/checkpoint/folder.h"

namespace gradwire {

// The pages that belong to `partition`, each within one of its blocks or buckets. It reads only the
// extents that the index says may have such pages. `partition` must outlive the source, and have
// the manifest's tensors and tables.
//
// Format 1 has no index. So that no call takes long, the source gives a page with no body whenever
// it has passed over a few megabytes of other partitions' pages.
PageSource PartitionPages(const CheckpointFolder& folder, const v1::Manifest& manifest,
                          const v1::PserverProgram& partition);
// Likewise for any valid pages.
PageSource PagesWithin(const v1::PserverProgram& partition, PageSource pages);

}  // namespace gradwire
