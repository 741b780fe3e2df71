#include "common/transport/record_writer.h"

#include <algorithm>

#include "common/base/fingerprint.h"
#include "common/transport/loans.h"
#include "common/transport/shared_buffers.h"

namespace gradwire {

void RecordWriter::Add(Frame frame, Loans* loans) {
  RecordPrefix prefix{RecordPrefix::kCopied, frame.followed, 0,
                      static_cast<uint32_t>(frame.header.size()), frame.payload.size()};
  const auto chunks = frame.payload.chunks();
  std::vector<Loan> lent;
  if (loans != nullptr && frame.payload.size() >= kLargePayloadBytes && chunks.size() <= kMaxLoans)
    lent = loans->Lend(frame.payload);
  if (lent.empty()) return Add(prefix, frame.header, "", std::move(frame.payload));

  const bool has_owner = std::ranges::any_of(
      chunks, [](const Payload::Chunk& chunk) { return chunk.owner != nullptr; });
  prefix.kind = has_owner ? RecordPrefix::kLent : RecordPrefix::kLentToKeep;
  prefix.body_bytes = lent.size() * sizeof(Loan);
  Add(prefix, frame.header, AsBytes(absl::MakeSpan(lent)), {});
}

void RecordWriter::AddEnd(const absl::Status& status) {
  Add({RecordPrefix::kEnd, static_cast<uint8_t>(status.code()), 0,
       static_cast<uint32_t>(status.message().size()), 0},
      status.message(), "", {});
}

void RecordWriter::Add(const RecordPrefix& prefix, absl::string_view header,
                       absl::string_view loans, Payload payload) {
  records_.push_back({prefix, absl::StrCat(header, loans), std::move(payload)});
  unwritten_bytes_ += records_.back().size();
}

void RecordWriter::MoveToBuffers(SharedBuffers& buffers) {
  for (auto record = records_.begin() + (written_ > 0); record != records_.end(); ++record) {
    if (record->payload.size() < kLargePayloadBytes) continue;
    const std::optional<uint16_t> buffer = buffers.Fill(record->payload);
    if (!buffer) continue;
    record->prefix.kind = RecordPrefix::kBuffered;
    record->prefix.buffer = *buffer;
    unwritten_bytes_ -= std::exchange(record->payload, {}).size();
  }
}

absl::Status RecordWriter::WriteTo(Pipe& pipe) {
  if (SharedBuffers* buffers = pipe.buffers()) MoveToBuffers(*buffers);
  iovec pieces[Pipe::kMaxPieces];
  size_t used = 0, skipped = written_;
  const auto gather = [&](absl::string_view bytes) {
    const size_t skip = std::min(skipped, bytes.size());
    skipped -= skip;
    if (skip < bytes.size() && used < Pipe::kMaxPieces)
      pieces[used++] = {const_cast<char*>(bytes.data() + skip), bytes.size() - skip};
  };
  for (auto record = records_.begin(); record != records_.end() && used < Pipe::kMaxPieces;
       ++record) {
    gather(AsBytes(absl::MakeSpan(&record->prefix, 1)));
    gather(record->head);
    for (const Payload::Chunk& chunk : record->payload.chunks()) gather(chunk.bytes);
  }
  GW_ASSIGN_OR_RETURN(const size_t count, pipe.Write({pieces, used}));
  unwritten_bytes_ -= count;
  for (written_ += count; !records_.empty() && written_ >= records_.front().size();
       records_.pop_front()) {
    written_ -= records_.front().size();
  }
  return absl::OkStatus();
}

}  // namespace gradwire
