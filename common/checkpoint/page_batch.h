// Pages in runs of a few megabytes, for one task or one message.

#pragma once

#include "common/plan/page.h"
#include "proto/internal/control.pb.h"

namespace gradwire {

struct PageBatch {
  // Takes the source's next pages, up to the one that reaches `target_bytes`. A page with no body
  // ends the batch, which may then be empty.
  static absl::StatusOr<PageBatch> Read(const PageSource& source, size_t target_bytes = 4 << 20);
  // The pages share the payload's bytes. An error says how the message is malformed.
  static absl::StatusOr<PageBatch> Unpack(const wire::PageBatch& message, const Payload& payload);

  // Fills in `message`, and returns its payload.
  Payload Pack(wire::PageBatch& message) const;

  std::vector<Page> pages;
  // The source has no further page.
  bool last = false;
};

}  // namespace gradwire
