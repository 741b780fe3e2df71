#include "trainer/api/row_reader.h"

#include <algorithm>
#include <map>

#include "common/plan/limits.h"
#include "common/rows/encoding.h"
#include "common/rows/pooling.h"

namespace gradwire {
namespace {

// A program may announce lookups that it never makes. Beyond so many of a table, the oldest goes.
constexpr ptrdiff_t kMostAnnounced = 8;

}  // namespace

std::shared_ptr<RowReader::Read> RowReader::NewRead(const RowLookup& lookup) {
  return std::make_shared<Read>(
      Read{uint32_t(lookup.table), lookup.training, std::make_shared<IdList>(lookup.ids)});
}

std::shared_ptr<RowReader::Read> RowReader::TakeAhead(const RowLookup& lookup) {
  const auto found = std::ranges::find_if(ahead_, [&](const auto& read) {
    return read->table == lookup.table && read->training == lookup.training &&
           read->ids->all() == lookup.ids;
  });
  if (found == ahead_.end()) return nullptr;
  std::shared_ptr<Read> read = std::move(*found);
  ahead_.erase(found);
  return read;
}

RowReader::IdLists RowReader::Begin(absl::Span<const RowLookup> lookups,
                                    absl::Span<const RowLookup> guesses) {
  // An earlier call's memory may be gone, if that was interrupted.
  wanted_.clear();
  destinations_.clear();
  IdLists lists;
  bool all_were_ahead = true;
  for (const RowLookup& lookup : lookups) {
    std::shared_ptr<Read> read = TakeAhead(lookup);
    all_were_ahead = all_were_ahead && read != nullptr;
    wanted_.push_back(read ? std::move(read) : NewRead(lookup));
    destinations_.push_back(lookup.values.data());
    lists.push_back(wanted_.back()->ids);
  }
  if (all_were_ahead) return lists;
  std::erase_if(ahead_, [](const auto& read) { return read->is_guess; });
  for (const RowLookup& guess : guesses) ahead_.emplace_back(NewRead(guess))->is_guess = true;
  return lists;
}

absl::StatusOr<bool> RowReader::EndWithin(absl::Duration patience) {
  while (!std::ranges::all_of(wanted_, &Read::has_rows)) {
    if (!exchange_) {
      Reads reads = wanted_;
      std::ranges::copy_if(ahead_, std::back_inserter(reads), &Read::is_guess);
      GW_RETURN_IF_ERROR(BeginExchange(reads));
    }
    if (!exchange_->ArriveWithin(patience)) return false;
    GW_RETURN_IF_ERROR(EndExchange());
  }
  for (size_t i = 0; i < wanted_.size(); ++i) {
    const Read& read = *wanted_[i];
    PoolRows({plan_.trainer().tables(read.table).width(), read.ids->Positions()}, read.rows.data(),
             destinations_[i]);
  }
  wanted_.clear();
  destinations_.clear();
  return true;
}

absl::Status RowReader::Prefetch(absl::Span<const RowLookup> lookups) {
  Reads reads;
  for (const RowLookup& lookup : lookups) {
    const auto is_of_table = [&](const auto& read) { return read->table == lookup.table; };
    if (std::ranges::count_if(ahead_, is_of_table) >= kMostAnnounced)
      ahead_.erase(std::ranges::find_if(ahead_, is_of_table));
    reads.push_back(ahead_.emplace_back(NewRead(lookup)));
  }
  if (!reads_ahead_ || reads.empty()) return absl::OkStatus();
  GW_RETURN_IF_ERROR(EndExchange());
  GW_RETURN_IF_ERROR(BeginExchange(reads));
  // The requests leave only when somebody looks for their responses.
  exchange_->ArriveWithin(absl::ZeroDuration());
  return absl::OkStatus();
}

void RowReader::IndexAnnounced() {
  for (const auto& read : ahead_) read->ids->Distinct();
}

absl::Status RowReader::BeforeRound(bool is_step) {
  std::erase_if(ahead_,
                [&](const auto& read) { return read->is_guess || (is_step && read->is_old); });
  for (const auto& read : ahead_) read->is_old = read->is_old || is_step;
  // The round may end in a resize, after which the responses would never come.
  return EndExchange();
}

absl::Status RowReader::Clear() {
  ahead_.clear();
  return EndExchange();
}

absl::Status RowReader::BeginExchange(const Reads& reads) {
  // A request has each table once, in order, and is either for training or not.
  std::map<uint32_t, RowQuery> by_table;
  size_t bytes = 0;
  for (const auto& read : reads) {
    if (read->has_rows || by_table.contains(read->table)) continue;
    const v1::TableSpec& spec = plan_.trainer().tables(read->table);
    const absl::Span<const uint64_t> ids = read->ids->Distinct();
    const size_t with_it = bytes + ids.size() * MessageBytesPerId(spec);
    if (!exchanged_.empty() &&
        (read->training != exchanged_[0]->training || with_it > kMaxRowBytes)) {
      continue;
    }
    bytes = with_it;
    read->rows.resize(ids.size() * spec.width());
    by_table[read->table] = {read->table, ids, read->rows.data()};
    exchanged_.push_back(read);
  }
  std::vector<RowQuery> queries;
  queries.reserve(by_table.size());
  for (const auto& [table, query] : by_table) queries.push_back(query);
  GW_ASSIGN_OR_RETURN(exchange_, store_.BeginReadRows(queries, exchanged_[0]->training));
  return absl::OkStatus();
}

absl::Status RowReader::EndExchange() {
  if (!exchange_) return absl::OkStatus();
  GW_RETURN_IF_ERROR(std::exchange(exchange_, nullptr)->Finish());
  for (const auto& read : exchanged_) read->has_rows = true;
  exchanged_.clear();
  return absl::OkStatus();
}

}  // namespace gradwire
