#include "pserver/core/partition_loader.h"

#include "common/base/report.h"
#include "common/checkpoint/partition_pages.h"
#include "common/job/cluster_view.h"

namespace gradwire::pserver {

using wire::ClusterView;
using wire::Response;

PartitionLoader::PartitionLoader(Partition& partition, const wire::OpenView& request,
                                 const wire::Join& job, const ServerOptions& options,
                                 absl::Time now, Outbox& outbox)
    : partition_(partition), outbox_(outbox), asked_at_(now) {
  const ClusterView& view = request.view();
  const CheckpointName name = NameOf(view.checkpoint());
  if (view.origin() == ClusterView::ORIGIN_CHECKPOINT && options.checkpoints) {
    ReadCheckpoint(*options.checkpoints, name);
  } else if (view.origin() == ClusterView::ORIGIN_EARLIER_JOB && options.continue_from &&
             options.continue_from->IsPublished(name).value_or(false)) {
    ReadCheckpoint(*options.continue_from, name);
  } else if (view.origin() == ClusterView::ORIGIN_PEER) {
    const uint32_t pserver = view.placement().replicas(request.source()).pserver();
    peer_ = absl::StrCat("pserver ", pserver, " (", Printable(job.endpoints(pserver)), ")");
    fetch_.set_generation(view.generation());
    fetch_.set_step(view.version());
    fetch_.mutable_fetch_pages()->set_slot(SlotOf(view.placement(), request.source()));
    fetch_.mutable_fetch_pages()->set_boot_id(request.source_boot_id());
    outbox_.fetches.push_back({job.endpoints(pserver), {fetch_.SerializeAsString()}});
  } else {
    End(Response::RESULT_NEEDS_PAGES);
  }
}

void PartitionLoader::ReadCheckpoint(const CheckpointFolder& folder, CheckpointName name) {
  // The source opens the checkpoint when the disk's thread first calls it. It has a copy of the
  // program, since that thread may outlast the partition.
  ReadNextBatch(std::make_shared<PageSource>(
      [folder, name, program = partition_.program(),
       pages = PageSource()]() mutable -> absl::StatusOr<std::optional<Page>> {
        if (pages) return pages();
        GW_ASSIGN_OR_RETURN(const v1::Manifest manifest, folder.ReadManifest(name));
        if (manifest.tables_size() != program.tables_size())
          return Refused(folder.PathOf(name), " is of another model");
        return (pages = PartitionPages(folder, manifest, program))();
      }));
}

void PartitionLoader::ReadNextBatch(const std::shared_ptr<PageSource>& pages) {
  const auto batch = std::make_shared<absl::StatusOr<PageBatch>>();
  const auto read = [pages, batch] { return (*batch = PageBatch::Read(*pages)).status(); };
  const auto done = [this, pages, batch](const absl::Status&) {
    if (Store(*batch)) ReadNextBatch(pages);
  };
  outbox_.tasks.push_back({"load", true, read, done});
}

void PartitionLoader::Fetched(absl::Time now, const Frame& frame) {
  if (result_ || peer_.empty()) return;
  wire::FetchPages& cursor = *fetch_.mutable_fetch_pages();
  wire::PserverMessage message;
  if (!message.ParseFromString(frame.header)) return FetchEnded(Invalid("a malformed message"));
  if (!message.has_pages() || message.pages().first() != cursor.received()) return;
  const absl::StatusOr<PageBatch> batch = PageBatch::Unpack(message.pages(), frame.payload);
  if (!Store(batch)) return;
  if (batch->pages.empty()) return FetchEnded(Invalid("a batch with no pages"));
  cursor.set_received(cursor.received() + batch->pages.size());
  *cursor.mutable_last_page() = batch->pages.back().header;
  asked_at_ = now;
  outbox_.fetches.push_back({std::nullopt, {fetch_.SerializeAsString()}});
}

void PartitionLoader::FetchEnded(const absl::Status& status) {
  if (result_ || peer_.empty()) return;
  End(Response::RESULT_FAILED, absl::StrCat("cannot copy from ", peer_, ": ", status.message()));
}

void PartitionLoader::Tick(absl::Time now, absl::Duration patience) {
  if (now - asked_at_ > patience) FetchEnded(TimedOut("it has fallen silent"));
}

bool PartitionLoader::Store(const absl::StatusOr<PageBatch>& batch) {
  absl::Status status = batch.status();
  for (size_t i = 0; status.ok() && i < batch->pages.size(); ++i)
    status = partition_.Write(batch->pages[i].header, batch->pages[i].payload);
  if (status.ok() && !batch->last) return true;
  if (status.ok() && !partition_.HasAllWeights())
    status = absl::DataLossError("it lacks some weights");
  const bool damaged =
      peer_.empty() && (absl::IsDataLoss(status) || absl::IsInvalidArgument(status));
  End(status.ok() ? Response::RESULT_DONE
      : damaged   ? Response::RESULT_DAMAGED
                  : Response::RESULT_FAILED,
      status.message());
  return false;
}

void PartitionLoader::End(Response::Result result, absl::string_view error) {
  result_.emplace().set_result(result);
  result_->set_error(std::string(error));
}

}  // namespace gradwire::pserver
