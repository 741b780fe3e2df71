#include "pserver/core/admission.h"

#include "absl/strings/str_join.h"
#include "common/base/report.h"
#include "common/job/cluster_view.h"
#include "common/plan/settings.h"
#include "pserver/storage/partition.h"

namespace gradwire::pserver {
namespace {

absl::Status CheckCluster(const wire::Join& join, const ServerOptions& options) {
  if (join.trainers() != options.trainers) {
    return Refused("the trainer has --trainers=", join.trainers(),
                   " but the pserver has --trainers=", options.trainers);
  }
  if (join.trainer() >= options.trainers) {
    return Invalid("there is no trainer ", join.trainer(), " among ", options.trainers);
  }
  const auto& replicas = join.placement().replicas();
  if (join.replica() >= uint32_t(replicas.size()))
    return Invalid("there is no replica ", join.replica());
  const uint32_t pserver = replicas[join.replica()].pserver();
  if (pserver != options.index || size_t(join.endpoints_size()) != options.endpoints.size()) {
    return Refused("the trainer expects pserver ", pserver,
                   " of --endpoints=", Printable(absl::StrJoin(join.endpoints(), ",")),
                   " but reached pserver ", options.index,
                   " of --endpoints=", absl::StrJoin(options.endpoints, ","));
  }
  const uint32_t copies = ReplicasOf(join.placement(), PartitionOf(join)).size();
  if (options.replicas.value_or(copies) != copies) {
    return Refused("the trainer has --replicas=", copies,
                   " but the pserver has --replicas=", *options.replicas);
  }
  const auto is_outside = [&](const auto& r) { return r.pserver() >= options.endpoints.size(); };
  if (std::ranges::any_of(replicas, is_outside) || SlotsOf(join, options) > kMaxPservers ||
      (copies > 1 && join.program().relaxed())) {
    return Invalid("this job cannot have its placement");
  }
  return absl::OkStatus();
}

// The most that the blocks take: two versions of the weights, two optimizer states and each
// slice's gradients, with their bookkeeping.
uint64_t DenseMemory(const v1::PserverProgram& program, uint32_t slices) {
  return (slices + 4) * (DenseBytes(program) + uint64_t{192} * program.blocks_size());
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
  const auto is_range = [](const auto& r) { return r.begin() <= r.end() && r.end() <= kBuckets; };
  if (program.buckets_size() != program.tables_size() ||
      !std::ranges::all_of(program.buckets(), is_range)) {
    return Invalid("it needs a range of buckets for each table");
  }
  for (const v1::TableSpec& table : program.tables()) {
    GW_RETURN_IF_ERROR(Annotate(ValidateTableSpec(table), "table " + Printable(table.name())));
  }
  const uint64_t needed = SlotsOf(join, options) * DenseMemory(program, options.trainers);
  if (needed > options.memory_bytes) {
    return Exhausted("a shard of ", FormatBytes(DenseBytes(program)), " needs up to ",
                     FormatBytes(needed), ", and the pserver has ",
                     FormatBytes(options.memory_bytes), "; use more pservers");
  }
  return absl::OkStatus();
}

}  // namespace

uint32_t PartitionOf(const wire::Join& join) {
  return join.placement().replicas(join.replica()).partition();
}

uint32_t SlotsOf(const wire::Join& join, const ServerOptions& options) {
  return ReplicasOn(join.placement(), options.index).size();
}

uint64_t TableMemory(const wire::Join& join, const ServerOptions& options) {
  const v1::PserverProgram& program = join.program();
  const uint64_t left =
      options.memory_bytes / SlotsOf(join, options) - DenseMemory(program, options.trainers);
  return program.table_memory() != 0 ? std::min(program.table_memory(), left)
                                     : DefaultTableMemory(left / options.memory_sharers);
}

absl::Status CheckJoin(const wire::Join& join, const ServerOptions& options) {
  GW_RETURN_IF_ERROR(CheckCluster(join, options));
  if (join.instance() == 0) return Invalid("Join has no instance");
  if (join.address().size() > 512) return Invalid("Join's address is too long");
  const absl::Duration timeout = absl::Milliseconds(static_cast<double>(join.timeout_ms()));
  if (timeout < kMinTimeout || timeout > kMaxTimeout) {
    return Invalid("Join's timeout of ", join.timeout_ms(), " ms is out of range");
  }
  return CheckProgram(join, options);
}

absl::Status CheckSameJob(const wire::Join& join, const wire::Join& first) {
  const std::string own = absl::StrCat("trainer ", join.trainer()),
                    other = absl::StrCat(first.trainer() == join.trainer() ? "the earlier " : "",
                                         "trainer ", first.trainer());
  std::vector<std::string> differences =
      Differences(join.settings(), "on " + own, first.settings(), "on " + other);
  const v1::PserverProgram &a = join.program(), &b = first.program();
  if (differences.empty() &&
      (a.SerializeAsString() != b.SerializeAsString() ||
       join.placement().SerializeAsString() != first.placement().SerializeAsString())) {
    differences.push_back(
        FirstDifference("tensor", a.tensors(), own, b.tensors(), other)
            .value_or(FirstDifference("table", a.tables(), own, b.tables(), other)
                          .value_or(absl::StrCat(own, " and ", other,
                                                 " have different blocks, modes or replicas"))));
  }
  if (differences.empty()) return absl::OkStatus();
  return Refused("the trainers differ: ", absl::StrJoin(differences, "; "));
}

absl::Status CheckOpenView(const wire::OpenView& request, const wire::Join& job,
                           const ServerOptions& options) {
  const wire::ClusterView& view = request.view();
  GW_RETURN_IF_ERROR(ValidateView(view, job.placement(), options.trainers));
  if (request.source() >= uint32_t(job.placement().replicas_size()))
    return Invalid("there is no replica ", request.source());
  if (job.program().relaxed() && (uint32_t(view.slice_owners_size()) != options.trainers ||
                                  !std::ranges::is_sorted(view.slice_owners()))) {
    return Invalid("each trainer of a relaxed job has the slice of its own number");
  }
  if (SlotsOf(job, options) * DenseMemory(job.program(), view.slice_owners_size()) >
      options.memory_bytes)
    return Exhausted("the pserver has no memory for ", view.slice_owners_size(), " slices");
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
