#include "common/plan/page.h"

#include <algorithm>

#include "common/base/fingerprint.h"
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

PageSource PagesOf(std::vector<Page> pages) {
  return [pages = std::move(pages), next = size_t{0}]() mutable -> std::optional<Page> {
    if (next == pages.size()) return std::nullopt;
    return std::exchange(pages[next++], {});
  };
}

PageSource Chain(PageSource first, PageSource second) {
  return [first = std::move(first), second = std::move(second)] {
    absl::StatusOr<std::optional<Page>> page = first();
    return page.ok() && !*page ? second() : page;
  };
}

absl::Status VisitPages(const PageSource& pages, absl::FunctionRef<absl::Status(Page)> visit) {
  while (true) {
    GW_ASSIGN_OR_RETURN(std::optional<Page> page, pages());
    if (!page) return absl::OkStatus();
    GW_RETURN_IF_ERROR(visit(*std::move(page)));
  }
}

bool IsValidTensorPage(const Page& page) {
  const v1::TensorPage& tensor = page.header.tensor();
  return tensor.plane() < kPlanes && tensor.size() > 0 && tensor.offset() >> 48 == 0 &&
         page.payload.size() == (tensor.zeros() ? 0 : tensor.size() * sizeof(float));
}

absl::StatusOr<size_t> LocatePage(const Blocks& blocks, const v1::TensorPage& page,
                                  const Payload* payload) {
  const int index = static_cast<int>(FirstFrom(blocks, page.tensor(), page.offset() + 1)) - 1;
  const v1::Block& block = index < 0 ? v1::Block::default_instance() : blocks[index];
  const uint64_t skipped = page.offset() - block.offset();
  if (index < 0 || block.tensor() != page.tensor() || skipped >= block.size() ||
      page.size() > block.size() - skipped || (payload == nullptr && page.size() != block.size())) {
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

Page BorrowPlane(const v1::Block& block, uint32_t plane, const float* tensor) {
  Page page{PageOf(block, plane)};
  page.payload.Append({AsBytes(absl::MakeSpan(tensor + block.offset(), block.size()))});
  return page;
}

absl::Span<const v1::Block* const> BlocksOf(const Blocks& blocks, uint32_t tensor) {
  const size_t first = FirstFrom(blocks, tensor, 0);
  return {blocks.data() + first, FirstFrom(blocks, tensor + 1, 0) - first};
}

}  // namespace gradwire
