#include "pserver/core/admission.h"

#include "absl/strings/str_join.h"
#include "common/base/report.h"
#include "common/plan/settings.h"
#include "pserver/storage/table_set.h"

namespace gradwire::pserver {
namespace {

uint32_t CopiesOf(const v1::Join& join) { return std::max(1u, join.replicas()); }

absl::Status CheckCluster(const v1::Join& join, const ServerOptions& options) {
  if (join.trainers() != options.trainers) {
    return Refused("the trainer has --trainers=", join.trainers(),
                   " but the pserver has --trainers=", options.trainers);
  }
  if (join.trainer() >= options.trainers) {
    return Invalid("there is no trainer ", join.trainer(), " among ", options.trainers);
  }
  if (join.pserver() != options.index ||
      static_cast<size_t>(join.endpoints_size()) != options.endpoints.size()) {
    return Refused("the trainer expects pserver ", join.pserver(),
                   " of --endpoints=", Printable(absl::StrJoin(join.endpoints(), ",")),
                   " but reached pserver ", options.index,
                   " of --endpoints=", absl::StrJoin(options.endpoints, ","));
  }
  const uint32_t replicas = CopiesOf(join);
  if (options.replicas.value_or(replicas) != replicas) {
    return Refused("the trainer has --replicas=", replicas,
                   " but the pserver has --replicas=", *options.replicas);
  }
  if (replicas > options.endpoints.size() || join.copy() >= replicas ||
      (replicas > 1 && join.program().relaxed())) {
    return Invalid("this job cannot have copy ", join.copy(), " of ", replicas);
  }
  return absl::OkStatus();
}

// Two versions of the weights, two optimizer states and each trainer's gradients, with their
// bookkeeping.
uint64_t DenseMemory(const v1::PserverProgram& program, const ServerOptions& options) {
  return (options.trainers + 4) * (ShardBytes(program) + uint64_t{192} * program.blocks_size());
}

absl::Status CheckProgram(const v1::Join& join, const ServerOptions& options) {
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
  for (const v1::TableSpec& table : program.tables()) {
    GW_RETURN_IF_ERROR(Annotate(ValidateTableSpec(table), "table " + Printable(table.name())));
  }
  const uint64_t needed = CopiesOf(join) * DenseMemory(program, options);
  if (needed > options.memory_bytes) {
    return Exhausted("a shard of ", FormatBytes(ShardBytes(program)), " needs up to ",
                     FormatBytes(needed), ", and the pserver has ",
                     FormatBytes(options.memory_bytes), "; use more pservers");
  }
  return absl::OkStatus();
}

}  // namespace

uint64_t ShardBytes(const v1::PserverProgram& program) {
  uint64_t bytes = 0;
  for (const v1::Block& block : program.blocks()) bytes += block.size() * sizeof(float);
  return bytes;
}

uint64_t TableMemory(const v1::Join& join, const ServerOptions& options) {
  const v1::PserverProgram& program = join.program();
  const uint64_t left = options.memory_bytes / CopiesOf(join) - DenseMemory(program, options);
  return program.table_memory() != 0 ? std::min(program.table_memory(), left)
                                     : DefaultTableMemory(left / options.memory_sharers);
}

absl::Status CheckJoin(const v1::Join& join, const ServerOptions& options) {
  if (join.protocol() != v1::PROTOCOL_VERSION_1) {
    return Refused("the trainer speaks protocol version ", join.protocol(),
                   " but the pserver speaks version ", v1::PROTOCOL_VERSION_1);
  }
  GW_RETURN_IF_ERROR(CheckCluster(join, options));
  if (join.instance() == 0) return Invalid("Join has no instance");
  if (join.address().size() > 512) return Invalid("Join's address is too long");
  const absl::Duration timeout = absl::Milliseconds(static_cast<double>(join.timeout_ms()));
  if (timeout < kMinTimeout || timeout > kMaxTimeout) {
    return Invalid("Join's timeout of ", join.timeout_ms(), " ms is out of range");
  }
  return CheckProgram(join, options);
}

absl::Status CheckSameJob(const v1::Join& join, const v1::Join& first) {
  const std::string own = absl::StrCat("trainer ", join.trainer()),
                    other = absl::StrCat("trainer ", first.trainer());
  std::vector<std::string> differences =
      Differences(join.settings(), "on " + own, first.settings(), "on " + other);
  const v1::PserverProgram &a = join.program(), &b = first.program();
  if (differences.empty() &&
      (a.SerializeAsString() != b.SerializeAsString() || CopiesOf(join) != CopiesOf(first))) {
    differences.push_back(
        FirstDifference("tensor", a.tensors(), own, b.tensors(), other)
            .value_or(FirstDifference("table", a.tables(), own, b.tables(), other)
                          .value_or(absl::StrCat(own, " and ", other,
                                                 " have different blocks, modes or replicas"))));
  }
  if (differences.empty()) return absl::OkStatus();
  return Refused("the trainers differ: ", absl::StrJoin(differences, "; "));
}

}  // namespace gradwire::pserver
