// What a trainer asks about tables and checkpoints, and what it makes of the answers. The questions
// lack their tickets, and each error is a pserver's breach of the protocol unless a comment says
// otherwise.

#pragma once

#include "trainer/client/session.h"

namespace gradwire {

// One for each pserver that has any of the ids. An error if one pserver has too many for a message.
absl::StatusOr<std::vector<Question>> AskToRead(const v1::Plan& plan,
                                                absl::Span<const RowQuery> queries, bool training);
absl::Status TakeRead(const v1::Plan& plan, absl::Span<const RowQuery> queries, uint32_t pserver,
                      const Answer& answer);

Question AskToScan(const v1::Plan& plan, const RowScan& scan);
absl::StatusOr<OwnedRows> TakeScan(const v1::Plan& plan, const RowScan& scan, const Answer& answer);

// That no pserver's part of these gradients is too large for a message.
absl::Status CheckPushSize(const v1::Plan& plan, absl::Span<const Rows> gradients);

// As ParameterStore::AwaitWritten, from each shard's answer. An error is that shard's own.
absl::StatusOr<std::vector<v1::CheckpointFile>> FilesOf(absl::Span<const v1::Answer> answers);

}  // namespace gradwire
