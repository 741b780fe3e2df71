#include "collective/agreement.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "absl/strings/ascii.h"
#include "absl/strings/str_join.h"
#include "collective/combine.h"
#include "common/base/report.h"

namespace gradwire::collective {
namespace {

using Spec = Announce::Array;

bool FromRoot(Announce::Kind kind) {
  return kind == Announce::BROADCAST || kind == Announce::SEND || kind == Announce::SCATTER;
}
bool ToRoot(Announce::Kind kind) { return kind == Announce::REDUCE || kind == Announce::GATHER; }
bool Splits(Announce::Kind kind) {
  return kind == Announce::SCATTER || kind == Announce::REDUCE_SCATTER ||
         kind == Announce::ALL_TO_ALL;
}
bool Joins(Announce::Kind kind) {
  return kind == Announce::GATHER || kind == Announce::ALL_GATHER || kind == Announce::ALL_TO_ALL;
}

bool Contributes(const Announce& announce, int rank) {
  return announce.kind() != Announce::BARRIER &&
         (!FromRoot(announce.kind()) || announce.root() == rank);
}

Shape ShapeOf(const Spec& spec) { return {spec.shape().begin(), spec.shape().end()}; }

// A scalar counts as one row.
int64_t Rows(const Spec& spec) { return spec.shape().empty() ? 1 : spec.shape(0); }

size_t RowBytes(const Spec& spec) {
  size_t bytes = SizeOf(static_cast<DType>(spec.type()));
  for (int axis = 1; axis < spec.shape_size(); ++axis) bytes *= spec.shape(axis);
  return bytes;
}

Shape WithRows(const Spec& spec, int64_t rows) {
  Shape shape = ShapeOf(spec);
  shape.resize(std::max<size_t>(shape.size(), 1));
  shape[0] = rows;
  return shape;
}

std::string Format(Spec::Type type, const Shape& shape) {
  return absl::AsciiStrToLower(Spec::Type_Name(type)) + " " + Printable(FormatShape(shape));
}

absl::Status CheckSpec(const Spec& spec) {
  constexpr int kMaxAxes = 64;
  double elements = 1;
  for (const int64_t size : spec.shape())
    elements *= size < 0 ? INFINITY : std::max<int64_t>(size, 1);
  if (Spec::Type_IsValid(spec.type()) && spec.shape_size() <= kMaxAxes &&
      elements <= kMaxElements) {
    return absl::OkStatus();
  }
  return Invalid("the type or the shape is not valid");
}

absl::Status CheckSplit(const Announce& announce, int64_t members) {
  const Spec& input = announce.input();
  if (input.shape().empty()) {
    return members == 1 && announce.splits().empty() ? absl::OkStatus()
                                                     : Invalid("a scalar cannot be split");
  }
  if (announce.splits().empty()) {
    if (Rows(input) % members == 0) return absl::OkStatus();
    return Invalid(Count(Rows(input), "row"), " cannot be split evenly among ", members, " ranks");
  }
  int64_t sum = 0;
  for (const int64_t rows : announce.splits()) {
    if (rows < 0 || rows > Rows(input))
      return Invalid("a split of ", rows, " rows is out of range");
    sum += rows;
  }
  if (announce.kind() == Announce::ALL_TO_ALL && announce.splits_size() == members &&
      sum == Rows(input)) {
    return absl::OkStatus();
  }
  return Invalid("the splits must be one for each rank, and add up to the rows");
}

// Of a kind that splits.
int64_t RowsTo(const Announce& announce, int members, int to) {
  return announce.splits().empty() ? Rows(announce.input()) / members : announce.splits(to);
}

// What is different about `other`, or null.
const char* Difference(const Announce& first, const Announce& other) {
  if (other.kind() != first.kind() || other.label() != first.label()) return "call";
  if (other.op() != first.op()) return "operation";
  if (other.root() != first.root()) return "root";
  if (first.kind() == Announce::BARRIER || FromRoot(first.kind())) return nullptr;
  if (other.input().type() != first.input().type()) return "dtype";
  const bool ragged = Joins(first.kind()) && first.ragged() && other.ragged();
  const bool same = ragged ? WithRows(other.input(), 0) == WithRows(first.input(), 0)
                           : std::ranges::equal(other.input().shape(), first.input().shape());
  return same ? nullptr : "shape";
}

}  // namespace

bool IsReduction(Announce::Kind kind) {
  return kind == Announce::REDUCE || kind == Announce::ALL_REDUCE ||
         kind == Announce::REDUCE_SCATTER;
}

absl::Status CheckAnnounce(const Announce& announce, const std::vector<int>& ranks, int member) {
  const Announce::Kind kind = announce.kind();
  if (!Announce::Kind_IsValid(kind) || !Announce::Op_IsValid(announce.op())) {
    return Invalid("the call is of a kind that this version does not know");
  }
  GW_RETURN_IF_ERROR(CheckSpec(announce.input()));
  GW_RETURN_IF_ERROR(CheckSpec(announce.output()));
  if ((FromRoot(kind) || ToRoot(kind)) &&
      std::count(ranks.begin(), ranks.end(), announce.root()) == 0) {
    return Invalid("rank ", announce.root(), " is not in the group");
  }
  if (!Contributes(announce, ranks[member])) return absl::OkStatus();
  if (!announce.has_input()) return Invalid("it has no input");
  if (!CanCombine(static_cast<DType>(announce.input().type()),
                  static_cast<ReduceOp>(announce.op()))) {
    return Invalid("a bitwise operation takes no floats");
  }
  return Splits(kind) ? CheckSplit(announce, ranks.size()) : absl::OkStatus();
}

absl::StatusOr<Agreement> Agree(Announcements announces, const std::vector<int>& ranks) {
  const Announce& first = *announces[0];
  Agreement agreement{first.kind(), static_cast<ReduceOp>(first.op())};
  agreement.announces = std::move(announces);
  const Announcements& all = agreement.announces;
  const auto disagreement = [&](absl::string_view what) {
    std::vector<std::string> texts(all.size());
    std::ranges::transform(all, texts.begin(), [](const auto& each) { return Describe(*each); });
    return Invalid("the ranks disagree on the ", what, ": ", ListByRank(ranks, texts));
  };
  // Where no root tells the members apart, what holds for one holds for the next that says the
  // same.
  const bool has_root = FromRoot(first.kind()) || ToRoot(first.kind());
  const auto repeats = [&](int i) { return !has_root && i > 0 && all[i] == all[i - 1]; };
  for (int i = 1; i < agreement.size(); ++i) {
    if (const char* what = repeats(i) ? nullptr : Difference(first, *all[i]))
      return disagreement(what);
  }
  for (int i = 0; i < agreement.size(); ++i) {
    if (repeats(i)) continue;
    if (const absl::Status status = CheckAnnounce(*all[i], ranks, i); !status.ok()) {
      return Annotate(status, absl::StrCat("rank ", ranks[i], " called ", Describe(*all[i])));
    }
    agreement.eager &= all[i]->eager();
    if (has_root && ranks[i] == first.root()) agreement.root = i;
  }
  const Spec::Type type = all[FromRoot(first.kind()) ? agreement.root : 0]->input().type();
  agreement.type = static_cast<DType>(type);
  for (int i = 0; i < agreement.size(); ++i) {
    if (!all[i]->has_output() || (repeats(i) && first.kind() != Announce::ALL_TO_ALL)) continue;
    const std::optional<Shape> shape = agreement.OutputShape(i);
    const Spec& output = all[i]->output();
    if (!shape || (output.type() == type && std::ranges::equal(output.shape(), *shape))) continue;
    return Invalid(disagreement(output.type() == type ? "shape" : "dtype").message(), "; rank ",
                   ranks[i], " has room for ", Format(output.type(), ShapeOf(output)),
                   " but would get ", Format(type, *shape));
  }
  return agreement;
}

std::vector<int64_t> Agreement::RowsFor(int member) const {
  std::vector<int64_t> rows;
  if (!Joins(kind) || (ToRoot(kind) && member != root)) return rows;
  for (const auto& from : announces) {
    rows.push_back(Splits(kind) ? RowsTo(*from, size(), member) : Rows(from->input()));
  }
  return rows;
}

std::optional<Shape> Agreement::OutputShape(int member) const {
  if (kind == Announce::BARRIER || (ToRoot(kind) && member != root) ||
      (kind == Announce::SEND && member == root)) {
    return std::nullopt;
  }
  const Spec& input = announces[FromRoot(kind) ? root : member]->input();
  if (Splits(kind) && input.shape().empty()) return Shape();
  if (Joins(kind)) {
    const std::vector<int64_t> rows = RowsFor(member);
    return WithRows(input, std::accumulate(rows.begin(), rows.end(), int64_t{0}));
  }
  return Splits(kind) ? WithRows(input, Rows(input) / size()) : ShapeOf(input);
}

ByteRange PartFor(const Announce& announce, const std::vector<int>& ranks, int from, int to) {
  const Announce::Kind kind = announce.kind();
  if (!Contributes(announce, ranks[from]) || (ToRoot(kind) && ranks[to] != announce.root()) ||
      (kind == Announce::SEND && to == from)) {
    return {};
  }
  const Spec& input = announce.input();
  const size_t row = RowBytes(input);
  if (!Splits(kind)) return {0, row * Rows(input)};
  size_t first = 0;
  for (int i = 0; i < to; ++i) first += RowsTo(announce, ranks.size(), i);
  return {row * first, row * RowsTo(announce, ranks.size(), to)};
}

size_t InputBytes(const Announce& announce, int rank) {
  return Contributes(announce, rank) ? RowBytes(announce.input()) * Rows(announce.input()) : 0;
}

std::string Describe(const Announce& announce) {
  const Announce::Kind kind = announce.kind();
  std::string text = absl::AsciiStrToLower(Announce::Kind_Name(kind));
  if (kind == Announce::SEND && !announce.has_input()) text = "recv";
  if (!announce.label().empty()) text = Printable(announce.label());
  if (IsReduction(kind))
    absl::StrAppend(&text, "(", absl::AsciiStrToLower(Announce::Op_Name(announce.op())), ")");
  if (announce.has_input() || announce.has_output()) {
    const Spec& spec = announce.has_input() ? announce.input() : announce.output();
    absl::StrAppend(&text, " of ", Format(spec.type(), ShapeOf(spec)));
  }
  if (kind == Announce::SEND && announce.has_input()) {
    return absl::StrCat(text, " to rank ", announce.receiver());
  }
  if (FromRoot(kind) || ToRoot(kind))
    absl::StrAppend(&text, ToRoot(kind) ? " to" : " from", " rank ", announce.root());
  return text;
}

std::string ListByRank(const std::vector<int>& ranks, const std::vector<std::string>& texts) {
  std::vector<std::string> entries;
  for (size_t i = 0; i < texts.size(); ++i) {
    if (std::find(texts.begin(), texts.end(), texts[i]) != texts.begin() + i) continue;
    std::vector<int> alike;
    for (size_t j = i; j < texts.size(); ++j) {
      if (texts[j] == texts[i]) alike.push_back(ranks[j]);
    }
    entries.push_back(absl::StrCat(alike.size() == 1 ? "rank " : "ranks ",
                                   absl::StrJoin(alike, ", "), ": ", texts[i]));
  }
  return absl::StrJoin(entries, "; ");
}

}  // namespace gradwire::collective
