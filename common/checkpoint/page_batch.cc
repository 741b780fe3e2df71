#include "common/checkpoint/page_batch.h"

namespace gradwire {

absl::StatusOr<PageBatch> PageBatch::Read(const PageSource& source, size_t target_bytes) {
  constexpr size_t kMostPages = 1024;
  PageBatch batch;
  for (size_t bytes = 0; bytes < target_bytes && batch.pages.size() < kMostPages;) {
    GW_ASSIGN_OR_RETURN(std::optional<Page> page, source());
    batch.last = !page;
    if (!page || page->header.body_case() == v1::StatePage::BODY_NOT_SET) break;
    bytes += page->payload.size();
    batch.pages.push_back(*std::move(page));
  }
  return batch;
}

absl::StatusOr<PageBatch> PageBatch::Unpack(const wire::PageBatch& message,
                                            const Payload& payload) {
  if (message.sizes_size() != message.headers_size()) return Invalid("each page needs one size");
  PageBatch batch{.last = message.last()};
  PayloadReader reader(payload);
  for (int i = 0; i < message.sizes_size(); ++i) {
    if (message.sizes(i) > reader.remaining()) return Invalid("its payload is too short");
    batch.pages.push_back({message.headers(i), reader.Take(message.sizes(i))});
  }
  if (reader.remaining() > 0) return Invalid("its payload is too long");
  return batch;
}

Payload PageBatch::Pack(wire::PageBatch& message) const {
  Payload payload;
  for (const Page& page : pages) {
    GW_CHECK(!page.fill);
    *message.add_headers() = page.header;
    message.add_sizes(page.payload.size());
    for (const Payload::Chunk& chunk : page.payload.chunks()) payload.Append(chunk);
  }
  message.set_last(last);
  return payload;
}

}  // namespace gradwire
