// What the members' announcements of one call mean. These are pure functions, so all members come
// to the same verdict.

#pragma once

#include <string>
#include <vector>

#include "collective/operation.h"
#include "common/tensor/shape.h"

namespace gradwire::collective {

// One for each member. Members that have said the same may share one.
using Announcements = std::vector<std::shared_ptr<const Announce>>;

// Announcements that fit together. Members are named by their position.
struct Agreement {
  Announce::Kind kind;
  ReduceOp op;
  DType type;
  // -1 if the kind has none.
  int root = -1;
  bool eager = true;
  Announcements announces;

  int size() const { return announces.size(); }
  // Nothing if the member gets nothing.
  std::optional<Shape> OutputShape(int member) const;
  // For the kinds that join rows along the first axis; else empty.
  std::vector<int64_t> RowsFor(int member) const;
};

// `ranks` are the members' ranks in the world. An error says what each of them did.
absl::StatusOr<Agreement> Agree(Announcements announces, const std::vector<int>& ranks);

bool IsReduction(Announce::Kind kind);

// Whether one announcement makes sense by itself. Agree checks this too.
absl::Status CheckAnnounce(const Announce& announce, const std::vector<int>& ranks, int member);

struct ByteRange {
  size_t offset = 0;
  size_t size = 0;
};

// The part of member `from`'s input that `to` needs. `announce` is `from`'s, and has been checked.
ByteRange PartFor(const Announce& announce, const std::vector<int>& ranks, int from, int to);

// The size of the input that a rank contributes. Its announcement has been checked.
size_t InputBytes(const Announce& announce, int rank);

// Such as "all_reduce(sum) of float32 [2, 3]".
std::string Describe(const Announce& announce);

// "ranks 0, 2: this; rank 1: that", from one text for each rank.
std::string ListByRank(const std::vector<int>& ranks, const std::vector<std::string>& texts);

}  // namespace gradwire::collective
