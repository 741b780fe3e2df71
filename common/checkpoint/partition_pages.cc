#include "common/checkpoint/partition_pages.h"

#include <algorithm>
#include <deque>

#include "common/checkpoint/chain.h"
#include "common/rows/buckets.h"

namespace gradwire {
namespace {

using Position = std::pair<uint32_t, uint64_t>;

// The partition's blocks that have an element from `first` to `last`, both included.
absl::Span<const v1::Block* const> BlocksBetween(const v1::PserverProgram& partition,
                                                 Position first, Position last) {
  const absl::Span<const v1::Block* const> all(partition.blocks().data(), partition.blocks_size());
  const auto* begin = std::ranges::partition_point(all, [&](const v1::Block* block) {
    return Position(block->tensor(), block->offset() + block->size()) <= first;
  });
  const auto* end = std::partition_point(begin, all.end(), [&](const v1::Block* block) {
    return Position(block->tensor(), block->offset()) <= last;
  });
  return {begin, size_t(end - begin)};
}

bool MayHavePages(const v1::PserverProgram& partition, const v1::Extent& extent) {
  const Position first(extent.first().index(), extent.first().offset());
  const Position last(extent.last().index(), extent.last().offset());
  if (extent.first().kind() == v1::StatePage::kTensor)
    return !BlocksBetween(partition, first, last).empty();
  if (extent.first().kind() != v1::StatePage::kRows) return true;
  for (uint32_t table = first.first;
       table <= last.first && table < uint32_t(partition.tables_size()); ++table) {
    for (const v1::BucketRange& buckets : partition.buckets(table).ranges()) {
      if (Position(table, buckets.begin()) <= last && first < Position(table, buckets.end()))
        return true;
    }
  }
  return false;
}

// Adds the parts of `page` that belong to the partition.
void AddOwnParts(const v1::PserverProgram& partition, Page page, std::deque<Page>& parts) {
  if (!page.header.has_tensor()) {
    const v1::RowPage& rows = page.header.rows();
    if (!page.header.has_rows() || HoldsBucket(partition, rows.table(), rows.bucket()))
      parts.push_back(std::move(page));
    return;
  }
  const v1::TensorPage& whole = page.header.tensor();
  const uint64_t end = whole.offset() + whole.size();
  const size_t element_bytes = whole.zeros() ? 0 : sizeof(float);
  for (const v1::Block* block :
       BlocksBetween(partition, {whole.tensor(), whole.offset()}, {whole.tensor(), end - 1})) {
    const uint64_t offset = std::max(whole.offset(), block->offset());
    const uint64_t size = std::min(end, block->offset() + block->size()) - offset;
    PayloadReader reader(page.payload);
    reader.Skip((offset - whole.offset()) * element_bytes);
    parts.push_back({page.header, reader.Take(size * element_bytes)});
    parts.back().header.mutable_tensor()->set_offset(offset);
    parts.back().header.mutable_tensor()->set_size(size);
  }
}

// The pages of the tensors that a model has gained since the checkpoint, which start as zeros.
std::vector<Page> NewTensors(const v1::Manifest& manifest, const v1::PserverProgram& partition) {
  std::vector<Page> pages;
  for (const v1::Block& block : partition.blocks()) {
    if (block.tensor() < uint32_t(manifest.tensors_size())) continue;
    const auto zeros = std::make_shared<std::string>(block.size() * sizeof(float), 0);
    pages.emplace_back(Page{PageOf(block, 0)}).payload.Append({*zeros, zeros});
  }
  return pages;
}

}  // namespace

PageSource PartitionPages(const CheckpointFolder& folder, const v1::Manifest& manifest,
                          const v1::PserverProgram& partition) {
  return Chain(
      PagesOf(NewTensors(manifest, partition)),
      PagesWithin(partition, ChainPages(folder, manifest,
                                        std::bind_front(MayHavePages, std::cref(partition)))));
}

PageSource PagesWithin(const v1::PserverProgram& partition, PageSource pages) {
  return [&partition, pages = std::move(pages),
          parts = std::deque<Page>()]() mutable -> absl::StatusOr<std::optional<Page>> {
    constexpr size_t kMostSkippedBytes = 4 << 20;
    for (size_t skipped = 0; parts.empty();) {
      if (skipped >= kMostSkippedBytes) return Page();
      GW_ASSIGN_OR_RETURN(std::optional<Page> page, pages());
      if (!page) return std::nullopt;
      skipped += page->payload.size();
      AddOwnParts(partition, *std::move(page), parts);
    }
    Page part = std::move(parts.front());
    parts.pop_front();
    return part;
  };
}

}  // namespace gradwire
