#include "pserver/core/admission.h"

#include <map>

#include "absl/strings/str_join.h"
#include "common/base/report.h"
#include "common/table/table_set.h"

namespace gradwire::pserver {
namespace {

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
  if (join.boot_id() != 0 && join.boot_id() != options.boot_id) {
    return Refused("the pserver was restarted, and has lost its shard");
  }
  return absl::OkStatus();
}

// The weights, two optimizer states and each trainer's gradients, with their bookkeeping.
uint64_t DenseMemory(const v1::PserverProgram& program, const ServerOptions& options) {
  return (options.trainers + 3) * (ShardBytes(program) + uint64_t{192} * program.blocks_size());
}

absl::Status CheckProgram(const v1::PserverProgram& program, const ServerOptions& options) {
  if (program.blocks_size() > kMaxBlocks || program.tensors_size() > kMaxBlocks) {
    return Exhausted("a model has at most ", kMaxBlocks, " blocks");
  }
  for (const v1::TensorSpec& tensor : program.tensors()) {
    if (!v1::TensorSpec::Rule_IsValid(tensor.rule())) {
      return Invalid("tensor ", Printable(tensor.name()), " has an unknown rule");
    }
  }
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
  const uint64_t needed = DenseMemory(program, options);
  if (needed > options.memory_bytes) {
    return Exhausted("a shard of ", FormatBytes(ShardBytes(program)), " needs up to ",
                     FormatBytes(needed), ", and the pserver has ",
                     FormatBytes(options.memory_bytes), "; use more pservers");
  }
  return absl::OkStatus();
}

using Difference = std::optional<std::pair<std::string, std::string>>;

template <typename Specs>
Difference FirstDifference(const char* noun, const Specs& a, const Specs& b) {
  for (int i = 0; i < std::max(a.size(), b.size()); ++i) {
    const auto show = [&](const Specs& specs) {
      return i < specs.size() ? absl::StrCat("the ", noun, " {", specs[i].ShortDebugString(), "}")
                              : absl::StrCat("no further ", noun);
    };
    if (show(a) != show(b)) return std::pair(Printable(show(a)), Printable(show(b)));
  }
  return std::nullopt;
}

Difference FirstDifference(const v1::PserverProgram& a, const v1::PserverProgram& b) {
  const Difference tensors = FirstDifference("tensor", a.tensors(), b.tensors());
  return tensors ? tensors : FirstDifference("table", a.tables(), b.tables());
}

}  // namespace

uint64_t ShardBytes(const v1::PserverProgram& program) {
  uint64_t bytes = 0;
  for (const v1::Block& block : program.blocks()) bytes += block.size() * sizeof(float);
  return bytes;
}

uint64_t TableMemory(const v1::PserverProgram& program, const ServerOptions& options) {
  const uint64_t left = options.memory_bytes - DenseMemory(program, options);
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
  return CheckProgram(join.program(), options);
}

absl::Status CheckSameJob(const v1::Join& join, const v1::Join& first) {
  std::map<std::string, std::pair<std::string, std::string>> settings;
  for (const v1::Setting& setting : join.settings())
    settings[setting.name()].first = setting.value();
  for (const v1::Setting& setting : first.settings()) {
    settings[setting.name()].second = setting.value();
  }
  const auto show = [](const std::string& value) {
    return value.empty() ? "unset" : Printable(value);
  };
  std::vector<std::string> differences;
  for (const auto& [name, values] : settings) {
    if (values.first == values.second) continue;
    differences.push_back(absl::StrCat(Printable(name), " is ", show(values.first), " on trainer ",
                                       join.trainer(), " but ", show(values.second), " on trainer ",
                                       first.trainer()));
    if (differences.size() == 8) break;
  }
  if (differences.empty() &&
      join.program().SerializeAsString() != first.program().SerializeAsString()) {
    const auto mine = FirstDifference(join.program(), first.program());
    differences.push_back(mine ? absl::StrCat("trainer ", join.trainer(), " has ", mine->first,
                                              " where trainer ", first.trainer(), " has ",
                                              mine->second)
                               : absl::StrCat("trainers ", join.trainer(), " and ", first.trainer(),
                                              " have different blocks or modes"));
  }
  if (differences.empty()) return absl::OkStatus();
  return Refused("the trainers differ: ", absl::StrJoin(differences, "; "));
}

}  // namespace gradwire::pserver
