#pragma once

#include "common/checkpoint/page_batch.h"
#include "pserver/core/context.h"
#include "pserver/core/page_fetcher.h"

namespace gradwire::pserver {

// Fills a new partition from the origin of its view: its own part of a checkpoint, another replica
// of it, or the replicas of the layout before. None of that state passes through a trainer.
class PartitionLoader {
 public:
  // Begins at once. The request has passed CheckOpenView, and `job` is the lead's Join. All but
  // `request` must outlive it.
  PartitionLoader(Partition& partition, const wire::OpenView& request, const wire::Join& job,
                  const Context& context, Outbox& outbox);

  // It is null unless the pages come from other pservers.
  PageFetcher* fetcher() { return fetcher_.get(); }

  // The response to the OpenView, once the loading has ended.
  std::optional<wire::Response> result() const;

 private:
  void ReadCheckpoint(const CheckpointFolder& folder, const v1::CheckpointId& id);
  void ReadNextBatch(const std::shared_ptr<PageSource>& pages);
  // Returns whether more pages are to come.
  bool Store(const absl::StatusOr<PageBatch>& batch);

  Partition& partition_;
  Outbox& outbox_;
  std::unique_ptr<PageFetcher> fetcher_;
  // The job's own checkpoint that is being read, on which the next may build.
  std::optional<CheckpointName> resumed_;
  std::optional<wire::Response> result_;
};

}  // namespace gradwire::pserver
