#include "pserver/core/admission.h"

#include "absl/strings/str_join.h"
#include "common/base/report.h"
#include "common/job/roster.h"
#include "common/job/shares.h"
#include "common/plan/settings.h"
#include "pserver/storage/partition.h"

namespace gradwire::pserver {
namespace {

absl::Status CheckCluster(const wire::Join& join, const ServerOptions& options) {
  const wire::Layout& layout = join.roster().layout();
  const uint32_t pserver = PserverOf(layout, join.replica()).id();
  const bool follows_flags = join.roster().epoch() == 0;
  if (pserver != options.index ||
      (follows_flags && size_t(layout.pservers_size()) != options.endpoints.size())) {
    return Refused("the trainer expects pserver ", pserver,
                   " of --endpoints=", Printable(absl::StrJoin(EndpointsOf(layout), ",")),
                   " but reached pserver ", options.index,
                   " of --endpoints=", absl::StrJoin(options.endpoints, ","));
  }
  if (options.replicas.value_or(layout.copies()) != layout.copies()) {
    return Refused("the trainer has --replicas=", layout.copies(),
                   " but the pserver has --replicas=", *options.replicas);
  }
  if (layout.copies() > 1 && join.program().relaxed()) return Invalid("this job has no replicas");
  return absl::OkStatus();
}

// How many replicas the pserver holds, which share its memory.
uint32_t SlotsOf(const wire::Join& join) { return join.roster().layout().copies(); }

// How many gradients a step brings for each block.
uint32_t SharesPerStep(const wire::Join& join) {
  wire::ClusterView view;
  *view.mutable_trainers() = join.roster().trainers();
  if (!join.program().relaxed())
    view.set_slices(std::max<uint32_t>(join.slices(), view.trainers_size()));
  return SharesOf(view).size();
}

bool IsValid(const v1::BucketSet& buckets) {
  uint32_t end = 0;
  return std::ranges::all_of(buckets.ranges(), [&end](const v1::BucketRange& range) {
    return std::exchange(end, range.end()) <= range.begin() && range.begin() < end &&
           end <= kBuckets;
  });
}

// The most that the blocks take: two versions of the weights and of any carried error, two
// optimizer states and each share's gradients, with their bookkeeping.
uint64_t DenseMemory(const wire::Join& join) {
  const v1::PserverProgram& program = join.program();
  const uint64_t copies = SharesPerStep(join) + (CarriesErrors(program) ? 6 : 4);
  return copies * (DenseBytes(program) + uint64_t{192} * program.blocks_size());
}

absl::Status CheckProgram(const wire::Join& join, const ServerOptions& options) {
  const v1::PserverProgram& program = join.program();
  if (program.blocks_size() > kMaxBlocks || program.tensors_size() > kMaxBlocks) {
    return Exhausted("a model has at most ", kMaxBlocks, " blocks");
  }
  for (const v1::TensorSpec& tensor : program.tensors()) {
    if (!v1::TensorSpec::Rule_IsValid(tensor.rule())) {
      return Invalid("tensor ", Printable(tensor.name()), " has an unknown rule");
    }
  }
  if (!v1::Compression_IsValid(program.compression())) return Invalid("its compression is unknown");
  if (!(program.kept_fraction() > 0 && program.kept_fraction() <= 1) &&
      program.compression() == v1::COMPRESSION_TOPK) {
    return Invalid("its compression cannot keep a fraction of ", program.kept_fraction());
  }
  if (program.relaxed() && (program.geo() || CarriesErrors(program)))
    return Invalid("a relaxed job has no exchanges, and carries no errors");
  int64_t previous = -1;
  for (const v1::Block& block : program.blocks()) {
    if (block.id() <= std::exchange(previous, block.id())) {
      return Invalid("block ", block.id(), " is out of order");
    }
    if (block.tensor() >= static_cast<size_t>(program.tensors_size())) {
      return Invalid("block ", block.id(), " belongs to no tensor");
    }
    if (block.size() == 0 || block.size() > kMaxBlockBytes / sizeof(float)) {
      return Invalid("block ", block.id(), " has ", block.size(), " elements");
    }
  }
  if (program.tables_size() > kMaxTables)
    return Exhausted("a model has at most ", kMaxTables, " tables");
  if (program.buckets_size() != program.tables_size() ||
      !std::ranges::all_of(program.buckets(), IsValid)) {
    return Invalid("it needs ranges of buckets for each table");
  }
  for (const v1::TableSpec& table : program.tables()) {
    GW_RETURN_IF_ERROR(Annotate(ValidateTableSpec(table), "table " + Printable(table.name())));
  }
  const uint64_t needed = SlotsOf(join) * DenseMemory(join);
  if (needed > options.memory_bytes) {
    return Exhausted("a shard of ", FormatBytes(DenseBytes(program)), " needs up to ",
                     FormatBytes(needed), ", and the pserver has ",
                     FormatBytes(options.memory_bytes), "; use more pservers");
  }
  return absl::OkStatus();
}

// What an error calls the trainers of two Joins.
std::pair<std::string, std::string> NamesOf(const wire::Join& join, const wire::Join& first) {
  return {
      join.trainer() == kNoTrainerId ? "this trainer" : absl::StrCat("trainer ", join.trainer()),
      absl::StrCat(first.trainer() == join.trainer() ? "the earlier " : "", "trainer ",
                   first.trainer())};
}

}  // namespace

uint32_t PartitionOf(const wire::Join& join) {
  return gradwire::PartitionOf(join.roster().layout(), join.replica());
}

TableBudget TableBudgetOf(const wire::Join& join, const ServerOptions& options) {
  TableBudget budget = TableBudget::Of(join.program().table_memory(), options.table_dir,
                                       options.memory_bytes / SlotsOf(join) - DenseMemory(join),
                                       options.memory_sharers);
  // The thread that waits sends the heartbeats too.
  budget.patience = absl::Milliseconds(250);
  return budget;
}

absl::Status ValidateJoin(const wire::Join& join) {
  GW_RETURN_IF_ERROR(ValidateRoster(join.roster()));
  if (join.replica() >= ReplicaCount(join.roster().layout()))
    return Invalid("there is no replica ", join.replica());
  if (join.trainer() >= kMaxId && !(join.trainer() == kNoTrainerId && IsElastic(join)))
    return Invalid("a trainer's id must be below ", kMaxId);
  if (join.slices() > kMaxSlices) return Invalid("a job has at most ", kMaxSlices, " slices");
  if (join.instance() == 0) return Invalid("Join has no instance");
  if (join.address().size() > 512) return Invalid("Join's address is too long");
  const absl::Duration timeout = absl::Milliseconds(static_cast<double>(join.timeout_ms()));
  if (timeout < kMinTimeout || timeout > kMaxTimeout) {
    return Invalid("Join's timeout of ", join.timeout_ms(), " ms is out of range");
  }
  return absl::OkStatus();
}

absl::Status CheckJoin(const wire::Join& join, const ServerOptions& options) {
  GW_RETURN_IF_ERROR(CheckCluster(join, options));
  return CheckProgram(join, options);
}

absl::Status OtherTrainerCount(const wire::Join& join, uint32_t trainers) {
  return Refused("the trainer has --trainers=", join.roster().trainers_size(),
                 " but the pserver has --trainers=", trainers);
}

absl::Status CheckSameSettings(const wire::Join& join, const wire::Join& first) {
  const auto [own, other] = NamesOf(join, first);
  const std::vector<std::string> differences =
      Differences(join.settings(), "on " + own, first.settings(), "on " + other);
  if (differences.empty()) return absl::OkStatus();
  return Refused("the trainers differ: ", absl::StrJoin(differences, "; "));
}

absl::Status CheckSameJob(const wire::Join& join, const wire::Join& first) {
  GW_RETURN_IF_ERROR(CheckSameSettings(join, first));
  const v1::PserverProgram &a = join.program(), &b = first.program();
  if (a.SerializeAsString() == b.SerializeAsString() && SlotsOf(join) == SlotsOf(first) &&
      join.slices() == first.slices()) {
    return absl::OkStatus();
  }
  const auto [own, other] = NamesOf(join, first);
  return Refused(
      "the trainers differ: ",
      FirstDifference("tensor", a.tensors(), own, b.tensors(), other)
          .value_or(FirstDifference("table", a.tables(), own, b.tables(), other)
                        .value_or(absl::StrCat(own, " and ", other,
                                               " have different blocks, modes or replicas"))));
}

absl::Status CheckOpenView(const wire::OpenView& request, const wire::Join& job,
                           const wire::Roster& roster, const ServerOptions& options) {
  const wire::ClusterView& view = request.view();
  GW_RETURN_IF_ERROR(ValidateView(view, job.roster(), job.slices()));
  if (request.source() >= ReplicaCount(job.roster().layout()))
    return Invalid("there is no replica ", request.source());
  if (const wire::Layout& source = roster.handover().source(); roster.has_handover()) {
    const auto& blocks = job.program().blocks();
    if ((!blocks.empty() && blocks.rbegin()->id() >= uint32_t(source.block_owners_size())) ||
        size_t(source.bucket_owners_size()) != size_t{kBuckets} * job.program().tables_size()) {
      return Invalid("the handover is of another model");
    }
  }
  if (options.continue_from && view.origin() == wire::ClusterView::ORIGIN_INITIAL)
    return Refused("--continue_from is set on the pserver but not on the trainer");
  const std::optional<CheckpointFolder>& folder = options.checkpoints;
  if (folder.has_value() != (request.mark() != 0)) {
    return Refused("--checkpoint_dir is set on the ",
                   folder ? "pserver but not on the trainer" : "trainer but not on the pserver");
  }
  const absl::StatusOr<bool> shared =
      folder ? folder->Has(CheckpointFolder::MarkName(request.mark())) : true;
  if (!shared.ok()) return Refused("--checkpoint_dir: ", shared.status().message());
  if (*shared) return absl::OkStatus();
  return Refused("its --checkpoint_dir=", folder->path(),
                 " is not the same folder as trainer 0's; all must share one");
}

}  // namespace gradwire::pserver
