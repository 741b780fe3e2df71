#include "pserver/storage/partition.h"

#include <algorithm>

#include "common/base/report.h"
#include "common/optimizer/hyperparameters.h"

namespace gradwire {

static_assert(kErrorPlane == 1 + kMaxSlots);

Partition::Partition(v1::PserverProgram program, const TableBudget& budget,
                     std::shared_ptr<BlockMemory> memory)
    : program_(std::move(program)), memory_(std::move(memory)), tables_(program_, budget) {
  for (const v1::Block& block : program_.blocks())
    blocks_.push_back({memory_->FirstWeights(block)});
}

const v1::TensorSpec& Partition::TensorOf(size_t block) const {
  return program_.tensors(program_.blocks(block).tensor());
}

void Partition::Inherit(const Partition& old) {
  tables_.Inherit(old.tables_);
  for (size_t i = 0; i < blocks_.size(); ++i) {
    const v1::TensorPage whole = PageOf(program_.blocks(i), 0).tensor();
    if (const absl::StatusOr<size_t> there = LocatePage(old.program_.blocks(), whole, nullptr);
        there.ok()) {
      blocks_[i] = old.blocks_[*there];
    }
  }
}

bool Partition::HasAllWeights() const {
  return std::ranges::all_of(blocks_, [](const Block& block) { return block.weights != nullptr; });
}

absl::Status Partition::CheckHyperparameters(const v1::Hyperparameters& hyperparameters) const {
  GW_RETURN_IF_ERROR(ValidateHyperparameters(hyperparameters));
  GW_RETURN_IF_ERROR(CheckSameKinds(hyperparameters_, hyperparameters));
  for (const v1::TensorSpec& tensor : program_.tensors()) {
    if (tensor.rule() != v1::TensorSpec::RULE_OPTIMIZE) continue;
    if (tensor.group() >= uint32_t(hyperparameters.groups_size()))
      return Invalid("it has no optimizer for tensor ", Printable(tensor.name()));
    GW_RETURN_IF_ERROR(CheckDenseOptimizer(tensor.name(), hyperparameters.groups(tensor.group())));
  }
  GW_RETURN_IF_ERROR(CheckAdopted(program_.tensors(), hyperparameters));
  return CheckTableOptimizers(program_.tables(), hyperparameters);
}

BlockUpdate Partition::NewUpdate(size_t block, const v1::Hyperparameters& hyperparameters,
                                 std::vector<BlockUpdate::Gradient> gradients) const {
  const v1::TensorSpec& tensor = TensorOf(block);
  BlockUpdate update{program_.blocks(block), block, tensor.rule(), tensor.group(),
                     std::move(gradients)};
  const auto& adopted = hyperparameters.adopted();
  if (const auto found = adopted.find(update.block.tensor()); found != adopted.end()) {
    update.kind = v1::TensorSpec::RULE_OPTIMIZE;
    update.group = found->second;
  }
  return update;
}

void Partition::BeginUpdate(BlockUpdate& update, const v1::Hyperparameters& hyperparameters,
                            double sum_of_squares) {
  Block& block = blocks_[update.index];
  if (update.gradients.empty()) return;
  update.weights = block.weights;
  if (update.kind != v1::TensorSpec::RULE_OPTIMIZE) return;
  update.rule = RuleFor(hyperparameters, update.group, block.updates + 1, sum_of_squares);
  update.slots = block.slots;
  // In a relaxed job a trainer may read the states while the update runs.
  update.slots_are_shared = std::exchange(block.slots_are_shared, false) || program_.relaxed();
  block.written_during_update = false;
  if (const BlockCodec codec(program_, update.block); codec.carries_errors()) {
    update.codec = codec;
    update.error = block.error;
  }
}

void Partition::EndUpdate(BlockUpdate& update) {
  Block& block = blocks_[update.index];
  const bool optimized = update.kind == v1::TensorSpec::RULE_OPTIMIZE;
  if (!update.new_weights || (optimized && block.written_during_update)) return;
  block.weights = std::move(update.new_weights);
  ++block.changes;
  if (!optimized) return;
  block.slots = std::move(update.slots);
  block.error = std::move(update.error);
  ++block.updates;
}

absl::Status Partition::CheckFinite(const BlockUpdate& update, uint64_t step) const {
  if (update.finite) return absl::OkStatus();
  return NotFinite(Printable(TensorOf(update.index).name()), step, update.culprit);
}

absl::StatusOr<Page> Partition::Read(const v1::StatePage& wanted) {
  if (!wanted.has_tensor()) return tables_.ReadRows(wanted.rows());
  Page page{wanted};
  v1::TensorPage& header = *page.header.mutable_tensor();
  GW_ASSIGN_OR_RETURN(const size_t index, LocatePage(program_.blocks(), header, nullptr));
  Block& block = blocks_[index];
  const Floats& plane = block.plane(header.plane());
  block.slots_are_shared |= header.plane() > 0;
  header.set_updates(block.updates);
  header.set_zeros(plane == nullptr);
  if (plane == nullptr) return page;
  GW_ASSIGN_OR_RETURN(page.payload, memory_->Read(program_.blocks(index), plane));
  return page;
}

absl::Status Partition::Write(const v1::StatePage& page, const Payload& payload) {
  if (page.has_table()) return tables_.WritePage(page.table());
  if (!page.has_tensor()) return tables_.WritePage(page.rows(), payload);
  const v1::TensorPage& header = page.tensor();
  GW_ASSIGN_OR_RETURN(const size_t index, LocatePage(program_.blocks(), header, &payload));
  if (header.plane() >= planes()) return absl::OkStatus();
  Block& block = blocks_[index];
  if (header.has_updates()) block.updates = header.updates();
  block.changes += header.plane() == 0;
  block.written_during_update = true;
  return memory_->Write(program_.blocks(index), header, payload, block.plane(header.plane()));
}

absl::Status Partition::ReadBlock(size_t block, std::vector<Page>& pages) {
  for (uint32_t plane = 0; plane < planes(); ++plane) {
    GW_ASSIGN_OR_RETURN(pages.emplace_back(), Read(PageOf(program_.blocks(block), plane)));
  }
  return absl::OkStatus();
}

absl::StatusOr<PageSource> Partition::Snapshot(std::vector<ChangeLog> changes) {
  std::vector<Page> pages;
  for (size_t block = 0; block < blocks_.size(); ++block)
    GW_RETURN_IF_ERROR(ReadBlock(block, pages));
  return Chain(PagesOf(std::move(pages)), tables_.Snapshot(std::move(changes)));
}

uint64_t DenseBytes(const v1::PserverProgram& program) {
  uint64_t bytes = 0;
  for (const v1::Block& block : program.blocks()) bytes += block.size() * sizeof(float);
  return bytes;
}

}  // namespace gradwire
