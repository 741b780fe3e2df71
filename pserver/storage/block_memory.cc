#include "pserver/storage/block_memory.h"

#include <algorithm>
#include <cmath>

#include "common/base/fingerprint.h"
#include "common/optimizer/kernels.h"

namespace gradwire {
namespace {

bool HasGradientsToMerge(const BlockUpdate& update) {
  return !update.gradients.empty() && update.kind != v1::TensorSpec::RULE_ASSIGN;
}

void CopyPage(const v1::TensorPage& page, const Payload& payload, float* values) {
  if (page.zeros()) std::fill_n(values, page.size(), 0.0f);
  PayloadReader(payload).CopyTo(values, payload.size());
}

class CopyOnWriteMemory : public BlockMemory {
 public:
  explicit CopyOnWriteMemory(BufferPool pool) : pool_(std::move(pool)) {}

  Floats FirstWeights(const v1::Block&) override { return nullptr; }

  absl::StatusOr<Payload> Read(const v1::Block& block, const Floats& plane) override {
    Payload payload;
    payload.Append({AsBytes(absl::MakeSpan(plane.get(), block.size())), plane});
    return payload;
  }

  absl::Status Write(const v1::Block& block, const v1::TensorPage& page, const Payload& payload,
                     Floats& plane) override {
    if (page.size() == block.size()) plane = nullptr;
    if (page.zeros() && !plane) return absl::OkStatus();
    // A block that is loaded from many small pages has no other reader, and is not copied for each.
    if (plane.use_count() != 1) {
      GW_ASSIGN_OR_RETURN(plane, page.size() == block.size()
                                     ? pool_.Take(block.size())
                                     : CopyOrZeros(plane.get(), block.size()));
    }
    CopyPage(page, payload, plane.get() + (page.offset() - block.offset()));
    return absl::OkStatus();
  }

  absl::Status Measure(absl::Span<BlockUpdate> updates) override {
    for (BlockUpdate& update : updates) {
      if (!HasGradientsToMerge(update)) continue;
      update.sum_of_squares = SumOfSquares(GradientsOf(update), update.block.size());
      NoteIfFinite(update, std::isfinite(update.sum_of_squares));
    }
    return absl::OkStatus();
  }

  absl::Status Apply(absl::Span<BlockUpdate> updates) override {
    for (BlockUpdate& update : updates) {
      if (HasGradientsToMerge(update)) {
        GW_RETURN_IF_ERROR(Compute(update));
      } else if (!update.gradients.empty()) {
        GW_ASSIGN_OR_RETURN(update.new_weights, CopyOrZeros(update.gradients.front().values.get(),
                                                            update.block.size()));
      }
      // The gradients' buffers go back to the pool while they are still in the cache.
      update.gradients.clear();
    }
    return absl::OkStatus();
  }

  absl::StatusOr<Floats> Allocate(size_t size) override { return pool_.Take(size); }

 private:
  static std::vector<WeightedGradient> GradientsOf(const BlockUpdate& update) {
    std::vector<WeightedGradient> gradients;
    gradients.reserve(update.gradients.size());
    for (const auto& each : update.gradients)
      gradients.push_back({each.values.get(), each.weight, each.brackets});
    return gradients;
  }

  static void NoteIfFinite(BlockUpdate& update, bool finite) {
    update.finite = finite;
    for (auto each = update.gradients.rbegin(); !finite && each != update.gradients.rend();
         ++each) {
      if (!AllFinite({each->values.get(), update.block.size()})) update.culprit = each->trainer;
    }
  }

  absl::StatusOr<Floats> CopyOrZeros(const float* old, size_t size) {
    GW_ASSIGN_OR_RETURN(Floats values, pool_.Take(size));
    old != nullptr ? std::copy_n(old, size, values.get()) : std::fill_n(values.get(), size, 0.0f);
    return values;
  }

  absl::Status Compute(BlockUpdate& update) {
    const size_t size = update.block.size();
    GW_ASSIGN_OR_RETURN(update.new_weights, pool_.Take(size));
    UpdateBuffers buffers{update.weights.get(), update.new_weights.get(), {}, size};
    for (size_t i = 0; i < update.rule.slots(); ++i) {
      if (!update.slots[i] || update.slots_are_shared) {
        GW_ASSIGN_OR_RETURN(update.slots[i], CopyOrZeros(update.slots[i].get(), size));
      }
      buffers.slots[i] = update.slots[i].get();
    }
    NoteIfFinite(update, ApplyUpdate(update.rule, GradientsOf(update), buffers));
    if (update.keeps_gradient) {
      GW_ASSIGN_OR_RETURN(update.kept_gradient, pool_.Take(size));
      Merge(GradientsOf(update), update.rule.scale, {update.kept_gradient.get(), size});
    }
    return update.codec ? CompressChange(*update.codec, update) : absl::OkStatus();
  }

  // Makes the new weights those that a trainer gets by adding the encoded change to the old.
  absl::Status CompressChange(const BlockCodec& codec, BlockUpdate& update) {
    const size_t size = update.block.size();
    GW_ASSIGN_OR_RETURN(update.error, CopyOrZeros(update.error.get(), size));
    const float* const old = update.weights.get();
    float* const weights = update.new_weights.get();
    float* const error = update.error.get();
    for (size_t i = 0; i < size; ++i) error[i] += weights[i] - old[i];
    codec.Decode(update.change.emplace(codec.Encode(error)), weights);
    for (size_t i = 0; i < size; ++i) {
      error[i] -= weights[i];
      weights[i] += old[i];
    }
    return absl::OkStatus();
  }

  BufferPool pool_;
};

class InPlaceMemory : public BlockMemory {
 public:
  InPlaceMemory(const v1::PserverProgram& program, const std::vector<float*>& weights,
                std::unique_ptr<Updater> updater)
      : updater_(std::move(updater)), tensors_(weights.size()) {
    for (size_t i = 0; i < weights.size(); ++i) tensors_[i].weights = weights[i];
    for (const v1::Block& block : program.blocks()) tensors_[block.tensor()].size += block.size();
  }

  Floats FirstWeights(const v1::Block& block) override {
    return {Floats(), tensors_[block.tensor()].weights + block.offset()};
  }

  absl::StatusOr<Payload> Read(const v1::Block& block, const Floats& plane) override {
    GW_ASSIGN_OR_RETURN(const auto on_host, updater_->Read(plane.get(), block.size()));
    Payload payload;
    payload.AppendCopy(AsBytes(on_host));
    return payload;
  }

  absl::Status Write(const v1::Block& block, const v1::TensorPage& page, const Payload& payload,
                     Floats& plane) override {
    // A damaged checkpoint may have left states here before an older one is loaded.
    if (page.zeros() && !plane && !tensors_[block.tensor()].slots[page.plane() - 1])
      return absl::OkStatus();
    if (!plane) {
      GW_ASSIGN_OR_RETURN(plane, Slot(block, page.plane() - 1));
    }
    return updater_->Write(plane.get() + (page.offset() - block.offset()), page.size(),
                           [&](float* values) { CopyPage(page, payload, values); });
  }

  absl::Status Measure(absl::Span<BlockUpdate> updates) override {
    std::vector<Updater::Block> blocks;
    for (const BlockUpdate& update : updates) {
      if (HasGradientsToMerge(update)) blocks.push_back(BlockOf(update));
    }
    GW_ASSIGN_OR_RETURN(const std::vector<double> sums, updater_->SumsOfSquares(blocks));
    auto sum = sums.begin();
    for (BlockUpdate& update : updates) {
      if (!HasGradientsToMerge(update)) continue;
      update.sum_of_squares = *sum++;
      if (!std::isfinite(update.sum_of_squares)) return FindCulprit(update);
    }
    return absl::OkStatus();
  }

  absl::Status Apply(absl::Span<BlockUpdate> updates) override {
    std::vector<Updater::Block> blocks;
    std::vector<BlockUpdate*> owners;
    for (BlockUpdate& update : updates) {
      if (update.gradients.empty()) continue;
      update.new_weights = update.weights;
      owners.push_back(&update);
      Updater::Block& block = blocks.emplace_back(BlockOf(update));
      if (update.kind == v1::TensorSpec::RULE_ASSIGN) continue;
      block.rule = &update.rule;
      for (size_t i = 0; i < update.rule.slots(); ++i) {
        GW_ASSIGN_OR_RETURN(update.slots[i], Slot(update.block, i));
        block.buffers.slots[i] = update.slots[i].get();
      }
    }
    GW_ASSIGN_OR_RETURN(const std::optional<size_t> spoiled, updater_->Apply(blocks));
    return spoiled ? FindCulprit(*owners[*spoiled]) : absl::OkStatus();
  }

  absl::StatusOr<Floats> Allocate(size_t size) override { return updater_->AllocateZeros(size); }

 private:
  // A tensor's states are allocated whole, which keeps them on huge pages.
  struct Tensor {
    float* weights = nullptr;
    size_t size = 0;
    std::array<Floats, kMaxSlots> slots;
  };

  static Updater::Block BlockOf(const BlockUpdate& update) {
    return {nullptr,
            {update.gradients[0].values.get(), update.gradients[0].weight},
            {update.weights.get(), update.weights.get(), {}, update.block.size()}};
  }

  absl::StatusOr<Floats> Slot(const v1::Block& block, size_t index) {
    Tensor& tensor = tensors_[block.tensor()];
    if (!tensor.slots[index]) {
      GW_ASSIGN_OR_RETURN(tensor.slots[index], Allocate(tensor.size));
    }
    return Floats(tensor.slots[index], tensor.slots[index].get() + block.offset());
  }

  absl::Status FindCulprit(BlockUpdate& update) {
    update.finite = false;
    GW_ASSIGN_OR_RETURN(const auto gradient,
                        updater_->Read(update.gradients[0].values.get(), update.block.size()));
    if (!AllFinite(gradient)) update.culprit = update.gradients[0].trainer;
    return absl::OkStatus();
  }

  const std::unique_ptr<Updater> updater_;
  std::vector<Tensor> tensors_;
};

}  // namespace

std::shared_ptr<BlockMemory> NewCopyOnWriteMemory(BufferPool pool) {
  return std::make_shared<CopyOnWriteMemory>(std::move(pool));
}

std::shared_ptr<BlockMemory> NewInPlaceMemory(const v1::PserverProgram& program,
                                              const std::vector<float*>& tensors,
                                              std::unique_ptr<Updater> updater) {
  return std::make_shared<InPlaceMemory>(program, tensors, std::move(updater));
}

}  // namespace gradwire
