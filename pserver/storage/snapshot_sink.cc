#include "pserver/storage/snapshot_sink.h"

#include "common/checkpoint/state_hash.h"
#include "pserver/storage/table_snapshot.h"

namespace gradwire {

absl::StatusOr<PageSource> SnapshotSink::Begin(Partition& partition, const wire::Snapshot& request,
                                               const Destination& destination) {
  const CheckpointName name{request.steps(), destination.generation};
  TableSet& tables = partition.tables();
  const bool is_increment =
      request.has_parent() &&
      tables.FavorsChanges(NameOf(request.parent()), DenseBytes(partition.program()));
  if (is_increment) {
    *result_.mutable_parent() = request.parent();
    for (const uint64_t steps : tables.Elapsed()) result_.add_elapsed(steps);
  } else {
    result_.set_state_hash(0);
  }
  std::vector<ChangeLog> changes;
  if (request.has_writer()) changes = tables.MarkCheckpoint(name);
  if (destination.IsToWrite(request)) {
    // Whoever writes a shard writes the same bytes, but two replicas' changes may differ.
    const std::string file = is_increment ? absl::StrCat("changes-", destination.replica)
                                          : absl::StrCat("shard-", destination.partition);
    const CheckpointFolder& folder = *destination.folder;
    file_ = std::make_unique<PageWriter>(folder.disk(), folder.PathOf(name), file,
                                         destination.writer_id);
  } else if (is_increment) {
    return PagesOf({});
  }
  if (!is_increment) changes.clear();
  return partition.Snapshot(std::move(changes));
}

absl::Status SnapshotSink::Add(Page page) {
  GW_RETURN_IF_ERROR(page.Complete());
  if (result_.has_state_hash()) result_.set_state_hash(result_.state_hash() + HashOfPage(page));
  if (!file_) return absl::OkStatus();
  return ForEachBucket(page, [this](const Page& part) { return file_->Append(part); });
}

absl::StatusOr<wire::Response> SnapshotSink::Close() {
  if (file_) {
    GW_ASSIGN_OR_RETURN(*result_.mutable_file(), file_->Close());
  }
  return result_;
}

}  // namespace gradwire
