#include "pserver/core/partition_loader.h"

#include "common/base/report.h"
#include "common/checkpoint/partition_pages.h"
#include "common/job/roster.h"

namespace gradwire::pserver {
namespace {

using wire::ClusterView;
using wire::Response;

Response ResponseWith(Response::Result result, absl::string_view error = "") {
  Response response;
  response.set_result(result);
  response.set_error(std::string(error));
  return response;
}

// Lists what a partition needs, by its owner among the `sources` partitions. What `kept` has is
// left out.
std::vector<PageFetcher::Order> OrdersFor(const v1::PserverProgram& program,
                                          const wire::Layout* sources, const Partition* kept) {
  std::vector<PageFetcher::Order> orders(sources ? sources->pservers_size() : 1);
  for (const v1::Block& block : program.blocks()) {
    if (kept && LocatePage(kept->program().blocks(), PageOf(block, 0).tensor(), nullptr).ok())
      continue;
    orders[sources ? sources->block_owners(block.id()) : 0].blocks.push_back(&block);
  }
  for (int table = 0; table < program.tables_size(); ++table) {
    for (const uint32_t bucket : BucketsOf(program, table)) {
      if (kept && HoldsBucket(kept->program(), table, bucket)) continue;
      const uint32_t owner = sources ? sources->bucket_owners(table * kBuckets + bucket) : 0;
      orders[owner].buckets.emplace_back(table, bucket);
    }
  }
  return orders;
}

}  // namespace

PartitionLoader::PartitionLoader(Partition& partition, const wire::OpenView& request,
                                 const wire::Join& job, const Context& context, Outbox& outbox)
    : partition_(partition), outbox_(outbox) {
  const ServerOptions& options = context.options;
  const ClusterView& view = request.view();
  const v1::CheckpointId& id = view.checkpoint();
  PageFetcher::Setup setup{partition, outbox, context.roster, view.generation(), view.version()};
  if (view.origin() == ClusterView::ORIGIN_CHECKPOINT && options.checkpoints) {
    resumed_ = NameOf(id);
    ReadCheckpoint(*options.checkpoints, id);
  } else if (view.origin() == ClusterView::ORIGIN_EARLIER_JOB && options.continue_from &&
             options.continue_from->IsPublished(NameOf(id)).value_or(false)) {
    ReadCheckpoint(*options.continue_from, id);
  } else if (view.origin() == ClusterView::ORIGIN_PEER) {
    std::vector<PageFetcher::Order> orders = OrdersFor(partition.program(), nullptr, nullptr);
    orders[0].holders = {PserverOf(job.roster().layout(), request.source())};
    fetcher_ = std::make_unique<PageFetcher>(setup, orders, context.now);
  } else if (view.origin() == ClusterView::ORIGIN_HANDOVER && context.roster.has_handover()) {
    const wire::Handover& handover = context.roster.handover();
    const wire::Layout& source = handover.source();
    const auto own = context.handed_over.find(SlotOf(job.roster().layout(), job.replica()));
    const Partition* kept = own == context.handed_over.end() ? nullptr : own->second.get();
    if (kept) partition.Inherit(*kept);
    std::vector<PageFetcher::Order> orders = OrdersFor(partition.program(), &source, kept);
    for (uint32_t replica = 0; replica < ReplicaCount(source); ++replica) {
      if (std::ranges::count(handover.out_of_sync(), replica) == 0)
        orders[gradwire::PartitionOf(source, replica)].holders.push_back(
            PserverOf(source, replica));
    }
    setup.retries = true;
    fetcher_ = std::make_unique<PageFetcher>(setup, orders, context.now);
  } else {
    const bool lost = view.origin() == ClusterView::ORIGIN_HANDOVER;
    result_ = lost ? ResponseWith(Response::RESULT_LOST, "its handover is over")
                   : ResponseWith(Response::RESULT_NEEDS_PAGES);
  }
}

std::optional<Response> PartitionLoader::result() const {
  if (!fetcher_) return result_;
  const std::optional<absl::Status>& status = fetcher_->result();
  if (!status) return std::nullopt;
  return ResponseWith(status->ok()                ? Response::RESULT_DONE
                      : absl::IsNotFound(*status) ? Response::RESULT_LOST
                                                  : Response::RESULT_FAILED,
                      status->message());
}

void PartitionLoader::ReadCheckpoint(const CheckpointFolder& folder, const v1::CheckpointId& id) {
  // The source opens the checkpoint when the disk's thread first calls it. It has a copy of the
  // program, since that thread may outlast the partition.
  ReadNextBatch(std::make_shared<PageSource>(
      [folder, id, program = partition_.program(),
       pages = PageSource()]() mutable -> absl::StatusOr<std::optional<Page>> {
        if (pages) return pages();
        GW_ASSIGN_OR_RETURN(const v1::Manifest manifest, folder.ReadManifest(id));
        if (manifest.tables_size() > program.tables_size())
          return Refused(folder.PathOf(NameOf(id)), " is of another model");
        return (pages = PartitionPages(folder, manifest, program))();
      }));
}

void PartitionLoader::ReadNextBatch(const std::shared_ptr<PageSource>& pages) {
  const auto batch = std::make_shared<absl::StatusOr<PageBatch>>();
  const auto read = [pages, batch] { return (*batch = PageBatch::Read(*pages)).status(); };
  const auto done = [this, pages, batch](const absl::Status&) {
    if (Store(*batch)) ReadNextBatch(pages);
  };
  outbox_.tasks.push_back({"load", Task::kCheckpointFile, read, done});
}

bool PartitionLoader::Store(const absl::StatusOr<PageBatch>& batch) {
  absl::Status status = batch.status();
  for (size_t i = 0; status.ok() && i < batch->pages.size(); ++i)
    status = partition_.Write(batch->pages[i].header, batch->pages[i].payload);
  if (status.ok() && !batch->last) return true;
  if (status.ok() && !partition_.HasAllWeights())
    status = absl::DataLossError("it lacks some weights");
  if (status.ok() && resumed_) partition_.tables().MarkCheckpoint(*resumed_);
  const bool damaged = absl::IsDataLoss(status) || absl::IsInvalidArgument(status);
  result_ = ResponseWith(status.ok() ? Response::RESULT_DONE
                         : damaged   ? Response::RESULT_DAMAGED
                                     : Response::RESULT_FAILED,
                         status.message());
  return false;
}

}  // namespace gradwire::pserver
