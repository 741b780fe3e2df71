#include "trainer/client/geo/tensor_drift.h"

#include <algorithm>
#include <cstring>

#include "common/base/fingerprint.h"

namespace gradwire {
namespace {

// An assigned tensor may hold integers, whose bits do not compare as floats.
bool HaveSameBits(const v1::Block& block, const float* a, const float* b) {
  return std::memcmp(a, b, block.size() * sizeof(float)) == 0;
}

}  // namespace

TensorDrift::TensorDrift(Partition& model)
    : model_(model), tensors_(model.program().tensors_size()) {
  std::vector<size_t> sizes(tensors_.size());
  for (const v1::Block& block : blocks_) sizes[block.tensor()] += block.size();
  for (size_t i = 0; i < sizes.size(); ++i) {
    auto& [shared, base, difference] = tensors_[i];
    for (RawVector<float>* values : {&shared, &base, &difference}) values->resize(sizes[i]);
  }
}

bool TensorDrift::IsAssigned(const v1::Block& block) const {
  return model_.TensorOf(block.id()).rule() == v1::TensorSpec::RULE_ASSIGN;
}

absl::Status TensorDrift::ReadOwn(const v1::Block& block, float* values) {
  GW_ASSIGN_OR_RETURN(const Page page, model_.Read(PageOf(block, 0)));
  PayloadReader(page.payload).CopyTo(values, page.payload.size());
  return absl::OkStatus();
}

absl::Status TensorDrift::WriteOwn(const v1::Block& block, const float* values) {
  Payload payload;
  payload.Append({AsBytes(absl::MakeSpan(values, block.size()))});
  return model_.Write(PageOf(block, 0), payload);
}

absl::Status TensorDrift::ShareOwnWeights() {
  for (const v1::Block& block : blocks_)
    GW_RETURN_IF_ERROR(ReadOwn(block, shared(block.tensor()) + block.offset()));
  return absl::OkStatus();
}

absl::Status TensorDrift::AdoptSharedWeights() {
  for (Tensor& tensor : tensors_) tensor.base = tensor.shared;
  for (const v1::Block& block : blocks_)
    GW_RETURN_IF_ERROR(WriteOwn(block, shared(block.tensor()) + block.offset()));
  return absl::OkStatus();
}

absl::StatusOr<std::vector<uint32_t>> TensorDrift::Take(absl::Span<const uint32_t> blocks) {
  std::vector<uint32_t> drifted;
  for (const uint32_t id : blocks) {
    const v1::Block& block = blocks_[id];
    float* const base = &tensors_[block.tensor()].base[block.offset()];
    float* const values = &tensors_[block.tensor()].difference[block.offset()];
    GW_RETURN_IF_ERROR(ReadOwn(block, values));
    if (HaveSameBits(block, values, base)) continue;
    drifted.push_back(id);
    if (IsAssigned(block)) {
      std::copy_n(values, block.size(), base);
      continue;
    }
    for (size_t i = 0, size = block.size(); i < size; ++i)
      values[i] = std::exchange(base[i], values[i]) - values[i];
  }
  return drifted;
}

absl::Status TensorDrift::Merge() {
  RawVector<float> own;
  for (const v1::Block& block : blocks_) {
    float* const base = &tensors_[block.tensor()].base[block.offset()];
    const float* const answer = shared(block.tensor()) + block.offset();
    if (HaveSameBits(block, answer, base)) continue;
    own.resize(block.size());
    GW_RETURN_IF_ERROR(ReadOwn(block, own.data()));
    if (!IsAssigned(block)) {
      for (size_t i = 0; i < own.size(); ++i) own[i] = answer[i] + (own[i] - base[i]);
      GW_RETURN_IF_ERROR(WriteOwn(block, own.data()));
    } else if (HaveSameBits(block, own.data(), base)) {
      GW_RETURN_IF_ERROR(WriteOwn(block, answer));
    }
    std::copy_n(answer, block.size(), base);
  }
  return absl::OkStatus();
}

std::vector<Page> TensorDrift::Bases() const {
  std::vector<Page> pages;
  for (const v1::Block& block : blocks_) {
    const Tensor& tensor = tensors_[block.tensor()];
    if (!HaveSameBits(block, &tensor.base[block.offset()], &tensor.shared[block.offset()]))
      pages.push_back(BorrowPlane(block, 0, tensor.base.data()));
  }
  return pages;
}

absl::Status TensorDrift::SetBase(const v1::TensorPage& page, const Payload& payload) {
  GW_RETURN_IF_ERROR(LocatePage(blocks_, page, &payload).status());
  PayloadReader(payload).CopyTo(&tensors_[page.tensor()].base[page.offset()], payload.size());
  return absl::OkStatus();
}

}  // namespace gradwire
