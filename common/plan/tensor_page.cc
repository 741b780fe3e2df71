#include "common/plan/tensor_page.h"

#include <algorithm>

#include "common/plan/limits.h"

namespace gradwire {
namespace {

size_t FirstFrom(const Blocks& blocks, uint32_t tensor, uint64_t offset) {
  const auto earlier = [&](const v1::Block& block) {
    return std::pair(block.tensor(), block.offset()) < std::pair(tensor, offset);
  };
  return std::partition_point(blocks.begin(), blocks.end(), earlier) - blocks.begin();
}

}  // namespace

absl::StatusOr<size_t> LocatePage(const Blocks& blocks, const v1::TensorPage& page,
                                  const Payload* payload) {
  const int index = FirstFrom(blocks, page.tensor(), page.offset());
  if (index == blocks.size() || blocks[index].tensor() != page.tensor() ||
      blocks[index].offset() != page.offset() || blocks[index].size() != page.size()) {
    return Invalid("tensor ", page.tensor(), " has no block of ", page.size(), " at ",
                   page.offset(), " here");
  }
  if (page.plane() >= kPlanes) return Invalid("there is no plane ", page.plane());
  if (payload == nullptr) return index;
  if (page.zeros() ? page.plane() == 0 || payload->size() != 0
                   : payload->size() != page.size() * sizeof(float)) {
    return Invalid("its page cannot have ", payload->size(), " bytes");
  }
  return index;
}

v1::StatePage PageOf(const v1::Block& block, uint32_t plane) {
  v1::StatePage page;
  page.mutable_tensor()->set_tensor(block.tensor());
  page.mutable_tensor()->set_offset(block.offset());
  page.mutable_tensor()->set_size(block.size());
  page.mutable_tensor()->set_plane(plane);
  return page;
}

absl::Span<const v1::Block* const> BlocksOf(const Blocks& blocks, uint32_t tensor) {
  const size_t first = FirstFrom(blocks, tensor, 0);
  return {blocks.data() + first, FirstFrom(blocks, tensor + 1, 0) - first};
}

}  // namespace gradwire
