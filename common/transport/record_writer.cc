#include "common/transport/record_writer.h"

#include <algorithm>

#include "common/base/fingerprint.h"
#include "common/transport/loans.h"

namespace gradwire {
namespace {

constexpr size_t kMaxPieces = 64;

}  // namespace

void RecordWriter::Add(Frame frame, Loans* loans) {
  RecordPrefix prefix{RecordPrefix::kCopied, frame.followed,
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
  Add({RecordPrefix::kEnd, static_cast<uint16_t>(status.code()),
       static_cast<uint32_t>(status.message().size()), 0},
      status.message(), "", {});
}

void RecordWriter::Add(const RecordPrefix& prefix, absl::string_view header,
                       absl::string_view loans, Payload payload) {
  records_.push_back(
      {absl::StrCat(AsBytes(absl::MakeSpan(&prefix, 1)), header, loans), std::move(payload)});
  unwritten_bytes_ += records_.back().size();
}

absl::Status RecordWriter::WriteTo(Pipe& pipe) {
  iovec pieces[kMaxPieces];
  size_t used = 0, skipped = written_;
  const auto gather = [&](absl::string_view bytes) {
    const size_t skip = std::min(skipped, bytes.size());
    skipped -= skip;
    if (skip < bytes.size() && used < kMaxPieces)
      pieces[used++] = {const_cast<char*>(bytes.data() + skip), bytes.size() - skip};
  };
  for (auto record = records_.begin(); record != records_.end() && used < kMaxPieces; ++record) {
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
