#include "collective/eager.h"

#include "collective/combine.h"
#include "collective/hub.h"

namespace gradwire::collective {
namespace {

// A member sends no more than this with its announcements, and a hub about as much to each member.
constexpr size_t kEagerBytes = 128 << 10;

}  // namespace

bool FitsAnnouncement(const Announce& announce, const std::vector<int>& ranks, int member) {
  const size_t input = InputBytes(announce, ranks[member]);
  if (input > kEagerBytes) return false;
  const Announce::Kind kind = announce.kind();
  const bool is_sent_to_each =
      kind == Announce::ALL_GATHER ||
      (!HasHub(ranks.size()) && (kind == Announce::ALL_REDUCE || kind == Announce::BROADCAST));
  return !is_sent_to_each || input * (ranks.size() - 1) <= kEagerBytes;
}

Payload Slice(const Payload& payload, ByteRange range) {
  PayloadReader reader(payload);
  reader.Skip(range.offset);
  return reader.Take(range.size);
}

void JoinParts(const Agreement& agreement, absl::Span<const Payload> parts,
               const Scattered& output) {
  if (IsReduction(agreement.kind)) return Combine(agreement.type, agreement.op, parts, output);
  size_t written = 0;
  for (const Payload& part : parts) {
    output.Write(written, part);
    written += part.size();
  }
}

absl::Status WrongSize(int rank) {
  return Invalid("rank ", rank, " announced another size than it sent");
}

}  // namespace gradwire::collective
