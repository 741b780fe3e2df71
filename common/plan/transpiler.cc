#include "common/plan/transpiler.h"

#include <algorithm>
#include <map>
#include <set>

#include "common/base/fingerprint.h"
#include "common/base/report.h"
#include "common/plan/limits.h"
#include "common/tensor/shape.h"

namespace gradwire {
namespace {

absl::Status Cut(const v1::Program& program, int64_t block_size, v1::TrainerProgram& trainer) {
  std::set<std::string> names;
  for (const v1::Parameter& parameter : program.parameters()) {
    const Shape shape(parameter.shape().begin(), parameter.shape().end());
    GW_RETURN_IF_ERROR(Annotate(ValidateShape(shape), "parameter " + parameter.name()));
    if (!names.insert(parameter.name()).second) {
      return Invalid("two parameters are named ", parameter.name());
    }
    const int64_t size = parameter.role() == v1::Parameter::FROZEN ? 0 : ElementCount(shape);
    if (trainer.blocks_size() + (size + block_size - 1) / block_size > kMaxBlocks) {
      return Invalid("blocks of ", block_size * sizeof(float),
                     " bytes cut the model into more than ", kMaxBlocks,
                     " blocks; raise --block_bytes");
    }
    for (int64_t offset = 0; offset < size; offset += block_size) {
      v1::Block& block = *trainer.add_blocks();
      block.set_id(trainer.blocks_size() - 1);
      block.set_tensor(trainer.tensors_size());
      block.set_offset(offset);
      block.set_size(std::min(block_size, size - offset));
    }
    v1::TensorSpec& tensor = *trainer.add_tensors();
    tensor.set_name(parameter.name());
    *tensor.mutable_shape() = parameter.shape();
    if (parameter.role() == v1::Parameter::STATISTIC) tensor.set_rule(v1::TensorSpec::RULE_ASSIGN);
  }
  return absl::OkStatus();
}

absl::Status AddTables(const v1::Program& program, const TranspileOptions& options,
                       v1::TrainerProgram& trainer) {
  if (program.tables_size() > kMaxTables)
    return Invalid("a model has at most ", kMaxTables, " tables");
  for (const v1::Table& table : program.tables()) {
    if (table.width() < 1 || table.width() > kMaxRowWidth) {
      return Invalid("table ", table.name(), ": its width must be from 1 to ", kMaxRowWidth);
    }
    const size_t index = trainer.tables_size();
    const auto optimizer = index < options.table_optimizers.size()
                               ? options.table_optimizers[index]
                               : TranspileOptions::TableOptimizer();
    v1::TableSpec& spec = *trainer.add_tables();
    spec.set_name(table.name());
    spec.set_width(table.width());
    spec.set_group(optimizer.group);
    spec.set_states(optimizer.states);
    spec.set_row_states(optimizer.row_states);
    const absl::StatusOr<v1::RowType> type = ParseRowType(table.type());
    GW_RETURN_IF_ERROR(Annotate(type.status(), "table " + Printable(table.name())));
    spec.set_type(*type);
    if (table.frozen()) continue;
    spec.set_uniform(table.uniform());
    spec.set_constant(table.constant());
    spec.set_key(Fingerprint(table.name(), options.seed));
    *spec.mutable_limits() = table.limits();
  }
  return absl::OkStatus();
}

void Balance(int pservers, v1::TrainerProgram& trainer) {
  std::vector<v1::Block*> blocks(trainer.mutable_blocks()->pointer_begin(),
                                 trainer.mutable_blocks()->pointer_end());
  std::stable_sort(blocks.begin(), blocks.end(),
                   [](const v1::Block* a, const v1::Block* b) { return a->size() > b->size(); });
  std::vector<uint64_t> loads(pservers);
  for (v1::Block* block : blocks) {
    const auto lightest = std::min_element(loads.begin(), loads.end());
    *lightest += block->size();
    block->set_pserver(lightest - loads.begin());
  }
}

void PlaceBlocks(const TranspileOptions& options, v1::TrainerProgram& trainer) {
  if (options.placement == Placement::kBalanced) return Balance(options.pservers, trainer);
  for (v1::Block& block : *trainer.mutable_blocks()) {
    const uint64_t key = options.placement == Placement::kHash
                             ? Fingerprint(trainer.tensors(block.tensor()).name(), block.offset())
                             : block.id();
    block.set_pserver(key % options.pservers);
  }
}

// Bucket b of table t goes to partition (b * partitions / kBuckets + t) % partitions. The tables
// take turns, so that no partition always gets the larger share.
v1::BucketSet ShareOfBuckets(uint32_t table, uint32_t partition, uint32_t partitions) {
  const uint32_t share = (partition + partitions - table % partitions) % partitions;
  const auto first = [&](uint32_t i) { return (i * kBuckets + partitions - 1) / partitions; };
  v1::BucketSet buckets;
  if (first(share) == first(share + 1)) return buckets;
  v1::BucketRange& range = *buckets.add_ranges();
  range.set_begin(first(share));
  range.set_end(first(share + 1));
  return buckets;
}

// In the order of their first use. Those that no node names follow in their own order, which for a
// framework's model is the best guess.
std::vector<uint32_t> TurnsOf(const v1::Program& program) {
  std::map<absl::string_view, uint32_t> by_name;
  for (const v1::Node& node : program.nodes()) {
    for (const std::string& input : node.inputs()) by_name.emplace(input, by_name.size() + 1);
  }
  std::vector<uint32_t> turns;
  for (const v1::Parameter& parameter : program.parameters())
    turns.push_back(by_name.emplace(parameter.name(), by_name.size() + 1).first->second);
  return turns;
}

}  // namespace

absl::StatusOr<v1::RowType> ParseRowType(const std::string& name) {
  if (name.empty() || name == "float32") return v1::ROW_TYPE_FLOAT32;
  if (name == "bf16") return v1::ROW_TYPE_BF16;
  return Invalid("'", Printable(name), "' is no type of rows; use float32 or bf16");
}

absl::StatusOr<v1::Plan> Transpile(const v1::Program& program, const TranspileOptions& options) {
  if (options.pservers < 1 || options.pservers > kMaxPservers) {
    return Invalid("a plan needs from 1 to ", kMaxPservers, " pservers, not ", options.pservers);
  }
  if (options.block_bytes < 4 || options.block_bytes > kMaxBlockBytes) {
    return Invalid("a block holds from 4 to ", kMaxBlockBytes, " bytes, not ", options.block_bytes);
  }
  v1::Plan plan;
  v1::TrainerProgram& trainer = *plan.mutable_trainer();
  *trainer.mutable_program() = program;
  GW_RETURN_IF_ERROR(Cut(program, options.block_bytes / 4, trainer));
  for (int i = 0; i < std::min<int>(trainer.tensors_size(), options.parameter_groups.size()); ++i) {
    trainer.mutable_tensors(i)->set_group(options.parameter_groups[i]);
  }
  PlaceBlocks(options, trainer);
  GW_RETURN_IF_ERROR(AddTables(program, options, trainer));
  const std::vector<uint32_t> turns = TurnsOf(program);
  for (int i = 0; i < options.pservers; ++i) {
    v1::PserverProgram& pserver = *plan.add_pservers();
    *pserver.mutable_tensors() = trainer.tensors();
    *pserver.mutable_tables() = trainer.tables();
    pserver.set_relaxed(options.relaxed);
    pserver.set_geo(options.geo);
    pserver.set_table_memory(options.table_memory);
    pserver.set_compression(options.compression.kind);
    pserver.set_kept_fraction(options.compression.kept_fraction);
    pserver.mutable_turns()->Add(turns.begin(), turns.end());
    for (int table = 0; table < trainer.tables_size(); ++table)
      *pserver.add_buckets() = ShareOfBuckets(table, i, options.pservers);
  }
  for (const v1::Block& block : trainer.blocks()) {
    *plan.mutable_pservers(block.pserver())->add_blocks() = block;
  }
  return plan;
}

v1::Plan InOnePartition(const v1::Plan& plan) {
  v1::Plan whole;
  v1::TrainerProgram& trainer = *whole.mutable_trainer() = plan.trainer();
  for (v1::Block& block : *trainer.mutable_blocks()) block.set_pserver(0);
  v1::PserverProgram& partition = *whole.add_pservers();
  *partition.mutable_tensors() = trainer.tensors();
  *partition.mutable_blocks() = trainer.blocks();
  *partition.mutable_tables() = trainer.tables();
  for (int table = 0; table < trainer.tables_size(); ++table)
    *partition.add_buckets() = ShareOfBuckets(table, 0, 1);
  return whole;
}

}  // namespace gradwire
