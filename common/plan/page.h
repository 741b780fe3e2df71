#pragma once

#include <functional>
#include <optional>
#include <utility>

#include "absl/functional/function_ref.h"
#include "common/base/payload.h"
#include "common/base/status.h"
#include "proto/plan.pb.h"
#include "proto/state.pb.h"

namespace gradwire {

struct Page {
  v1::StatePage header;
  Payload payload;
  // If set, the payload still lacks rows that lie on disk, and this reads them. Any thread may.
  std::function<absl::Status()> fill;

  // Call it before the payload of a page from a Partition is used.
  absl::Status Complete() { return fill ? std::exchange(fill, nullptr)() : absl::OkStatus(); }
};
// Gives nothing once it has given all.
using PageSource = std::function<absl::StatusOr<std::optional<Page>>()>;

PageSource PagesOf(std::vector<Page> pages);
PageSource Chain(PageSource first, PageSource second);
// Stops at the first error, of the source or of `visit`.
absl::Status VisitPages(const PageSource& pages, absl::FunctionRef<absl::Status(Page)> visit);

// Whether a page of a tensor has a possible plane and place, and a payload that fits them.
bool IsValidTensorPage(const Page& page);

using Blocks = google::protobuf::RepeatedPtrField<v1::Block>;

// The position of a page's block among some of a plan's. Unless `payload` is null, it is the
// page's, which may then be a part of the block.
absl::StatusOr<size_t> LocatePage(const Blocks& blocks, const v1::TensorPage& page,
                                  const Payload* payload);

v1::StatePage PageOf(const v1::Block& block, uint32_t plane);
// The page of a block's plane, which borrows its values from the whole tensor's.
Page BorrowPlane(const v1::Block& block, uint32_t plane, const float* tensor);

// The blocks of one tensor, among all of a plan's.
absl::Span<const v1::Block* const> BlocksOf(const Blocks& blocks, uint32_t tensor);

}  // namespace gradwire
