#include "pserver/storage/table_set.h"

#include <malloc.h>

#include <algorithm>
#include <cmath>

#include "common/base/fingerprint.h"
#include "common/base/report.h"
#include "common/optimizer/hyperparameters.h"
#include "pserver/storage/table_snapshot.h"

namespace gradwire {

Payload RowsRead::AsPayload() const {
  Payload payload;
  payload.Append({AsBytes(absl::MakeConstSpan(*values)), values});
  return payload;
}

TableBudget TableBudget::Of(uint64_t table_memory, const std::string& folder, uint64_t free,
                            uint32_t sharers) {
  // The rest is for the messages and for other processes.
  const uint64_t usual = free / sharers / 4 * 3, given = std::min(table_memory, free);
  if (folder.empty()) return {given != 0 ? given : usual};
  // The ids need room too.
  const uint64_t hot_rows = given != 0 ? std::min(given, free / 4 * 3) : usual / 2;
  return {(given != 0 ? free : usual) - hot_rows, folder, hot_rows};
}

TableSet::TableSet(const v1::PserverProgram& program, const TableBudget& budget)
    : program_(program), memory_(budget.memory), patience_(budget.patience) {
  if (!budget.folder.empty() && !program.tables().empty())
    tier_ = std::make_shared<DiskTier>(budget.folder, budget.hot_rows);
  const BufferPool pool;
  for (const v1::TableSpec& spec : program.tables()) {
    Table::Options options{tier_ ? tier_->NewStore(size(), RowFormat(spec).size()) : nullptr,
                           (size_t{1} << 20) / program.tables_size()};
    tables_.push_back(std::make_shared<Entry>(spec, pool, std::move(options)));
  }
}

void TableSet::Inherit(const TableSet& old) {
  tables_ = old.tables_;
  tier_ = old.tier_;
}

void TableSet::UseThreads(RowThreads threads) {
  threads_ = threads;
  for (const auto& table : tables_) table->rows.UseThreads(threads);
}

void TableSet::DropForeignBuckets() {
  for (uint32_t table = 0; table < size(); ++table) {
    for (uint32_t bucket = 0; bucket < kBuckets; ++bucket) {
      if (!HoldsBucket(program_, table, bucket)) tables_[table]->rows.DropBucket(bucket);
    }
  }
}

std::vector<v1::TableCount> TableSet::Count() const {
  std::vector<v1::TableCount> counts;
  counts.reserve(tables_.size());
  for (uint32_t table = 0; table < size(); ++table)
    counts.push_back(tables_[table]->rows.Count(BucketsOf(program_, table)));
  return counts;
}

absl::Status TableSet::CheckOwnBucket(const v1::RowPage& page) const {
  if (page.table() < size() && HoldsBucket(program_, page.table(), page.bucket()))
    return absl::OkStatus();
  return Invalid("bucket ", page.bucket(), " of table ", page.table(), " is not on this pserver");
}

absl::StatusOr<RowsRead> TableSet::Read(const wire::ReadRows& request, const Payload& ids,
                                        DiskReads& reads) const {
  GW_ASSIGN_OR_RETURN(auto wanted, ParseRows(request.rows(), ids, program_, RowContents::kIds));
  if (request.ahead()) {
    for (const OwnedRows& rows : std::exchange(wanted, {}))
      tables_[rows.table]->rows.PrepareRead(rows.ids, reads);
  }
  size_t size = 0;
  for (const OwnedRows& rows : wanted)
    size += rows.ids.size() * program_.tables(rows.table).width();
  if (size * sizeof(float) > kMaxRowBytes)
    return Invalid("it asks for more rows than the ", FormatBytes(kMaxRowBytes), " of a response");
  const auto values = std::make_shared<RawVector<float>>(size);
  float* next = values->data();
  for (const OwnedRows& rows : wanted) {
    tables_[rows.table]->rows.Read(rows.ids, request.training(), next, reads);
    next += rows.ids.size() * program_.tables(rows.table).width();
  }
  if (!reads.empty()) reads.Keep(values);
  return RowsRead{std::move(wanted), values};
}

absl::Status TableSet::Deliver(const DiskReads& reads) {
  reads.Deliver();
  return tier_ ? tier_->MakeRoom(patience_) : absl::OkStatus();
}

absl::StatusOr<Page> TableSet::ReadRows(const v1::RowPage& wanted) const {
  GW_RETURN_IF_ERROR(CheckOwnBucket(wanted));
  const Entry& table = *tables_[wanted.table()];
  GW_RETURN_IF_ERROR(CheckRowPage(wanted, table.rows.spec()));
  DiskReads reads;
  RowPage all{wanted};
  // The disk's rows are delivered into each bucket's own records, so those are not copied.
  std::vector<Payload::Chunk> records;
  const size_t end = RangeFrom(program_, wanted.table(), wanted.bucket()).end;
  for (v1::RowPage rest = wanted; rest.bucket() < end && rest.count() > 0;) {
    RowPage page = table.rows.ReadPage(rest, reads);
    records.push_back(OwningChunk(std::exchange(page.records, {})));
    all.Append(page);
    rest.set_bucket(rest.bucket() + 1);
    rest.set_first(0);
    rest.set_count(wanted.count() - all.ids.size());
  }
  all.header.set_count(all.ids.size());
  all.header.set_updates(wanted.training() ? table.updates : 0);
  for (const Payload::Chunk& chunk : records) reads.Keep(chunk.owner);
  Page page = ToPage(std::move(all), std::move(reads));
  for (Payload::Chunk& chunk : records) page.payload.Append(std::move(chunk));
  return page;
}

absl::StatusOr<Page> TableSet::ReadWholePage(v1::RowPage from) const {
  GW_RETURN_IF_ERROR(CheckOwnBucket(from));
  const Entry& table = *tables_[from.table()];
  from.set_weights(true);
  from.set_training(true);
  from.set_updates(table.updates);
  from.set_count(RowPage::Capacity(from, table.rows.spec()));
  DiskReads reads;
  RowPage page = table.rows.ReadPage(from, reads);
  return ToPage(std::move(page), std::move(reads));
}

absl::Status TableSet::WritePage(const v1::RowPage& header, const Payload& payload) {
  GW_RETURN_IF_ERROR(CheckOwnBucket(header));
  Entry& table = *tables_[header.table()];
  GW_ASSIGN_OR_RETURN(const RowPage page, RowPage::Parse(header, payload, table.rows.spec()));
  GW_RETURN_IF_ERROR(table.rows.WritePage(page));
  if (header.training()) table.updates = header.updates();
  return KeepBudget(absl::InfiniteDuration());
}

absl::Status TableSet::WritePage(const v1::TablePage& page) {
  if (page.table() >= size()) return Invalid("there is no table ", page.table());
  // Each file of a checkpoint has such a page, even that of a partition with no bucket of the
  // table.
  tables_[page.table()]->updates = std::max(tables_[page.table()]->updates, page.updates());
  for (const uint8_t bucket : page.replaced_buckets()) {
    if (HoldsBucket(program_, page.table(), bucket)) tables_[page.table()]->rows.DropBucket(bucket);
  }
  return absl::OkStatus();
}

std::vector<ChangeLog> TableSet::MarkCheckpoint(CheckpointName name) {
  marked_ = name;
  std::vector<ChangeLog> changes;
  changes.reserve(size());
  for (const auto& table : tables_) {
    changes.push_back(table->rows.RestartLog());
    table->steps_at_mark = table->steps;
  }
  return changes;
}

bool TableSet::FavorsChanges(CheckpointName parent, uint64_t dense_bytes) {
  if (marked_ != parent) return false;
  uint64_t changed = dense_bytes, all = dense_bytes;
  for (uint32_t table = 0; table < size(); ++table) {
    Table& rows = tables_[table]->rows;
    // An id and an age go with each record.
    const size_t row_bytes = 16 + sizeof(float) * (rows.spec().width() + StateSize(rows.spec()));
    changed += row_bytes * rows.CountChanges();
    all += row_bytes * rows.CountIds({0, kBuckets});
  }
  return 2 * changed < all;
}

std::vector<uint64_t> TableSet::Elapsed() const {
  std::vector<uint64_t> steps;
  steps.reserve(size());
  for (const auto& table : tables_) steps.push_back(table->steps - table->steps_at_mark);
  return steps;
}

PageSource TableSet::Snapshot(std::vector<ChangeLog> changes) {
  std::vector<TableSnapshot::Source> sources;
  for (uint32_t table = 0; table < size(); ++table) {
    sources.push_back({tables_[table]->rows, tables_[table]->updates});
    for (const uint32_t bucket : BucketsOf(program_, table)) sources.back().buckets.set(bucket);
    if (!changes.empty()) sources.back().changes = std::move(changes[table]);
  }
  return std::bind_front(&TableSnapshot::Next, std::make_shared<TableSnapshot>(std::move(sources)));
}

absl::Status TableSet::KeepBudget(absl::Duration patience) {
  if (tier_) GW_RETURN_IF_ERROR(tier_->MakeRoom(patience));
  uint64_t bytes = 0;
  for (const auto& table : tables_) bytes += table->rows.bytes();
  // Outgrown indexes leave holes in the heap that are too small for the new ones, and would cost a
  // fifth of the ids' memory.
  if (tier_ && bytes > bytes_at_trim_ + std::max<uint64_t>(bytes_at_trim_ / 16, 4 << 20)) {
    malloc_trim(0);
    bytes_at_trim_ = bytes;
  }
  if (bytes <= memory_) return absl::OkStatus();
  const std::vector<v1::TableCount> counts = Count();
  const auto largest = std::ranges::max_element(counts, {}, &v1::TableCount::bytes);
  return Exhausted(
      tier_ ? "the tables' ids, which stay in memory, have outgrown the "
            : "the tables have outgrown the ",
      FormatBytes(memory_), tier_ ? " that are free" : " of --table_memory", "; the largest here, ",
      Printable(program_.tables(largest - counts.begin()).name()), ", takes ",
      FormatBytes(largest->bytes()), " for ", gradwire::Count(largest->rows(), "row"),
      tier_ ? ". Lower --table_memory" : ". Raise that, give the pservers --table_dir",
      ", use more pservers, or limit the rows with --max_rows, --expire_after or --admit_after");
}

std::vector<MergedRows> TableSet::Merge(absl::Span<const RowContribution> contributions,
                                        SliceRun root) {
  std::vector<MergedRows> all(tables_.size());
  std::vector<std::vector<RowTerm>> terms(tables_.size());
  std::vector<std::vector<uint32_t>> first_slices(tables_.size());
  for (const RowContribution& contribution : contributions) {
    for (const Rows& rows : contribution.tables) {
      all[rows.table].parts.emplace_back(contribution.trainer, rows);
      terms[rows.table].push_back({rows, contribution.weight});
      first_slices[rows.table].push_back(contribution.first_slice);
    }
  }
  for (size_t table = 0; table < all.size(); ++table) {
    if (terms[table].size() == 1) all[table].weight = terms[table][0].weight;
    if (terms[table].size() < 2) continue;
    const std::vector<Brackets> brackets = BracketsOf(root, first_slices[table]);
    for (size_t i = 0; i < brackets.size(); ++i) terms[table][i].brackets = brackets[i];
    const v1::TableSpec& spec = program_.tables(table);
    union_.Unite(terms[table]);
    union_.Sum(terms[table], spec.width(), CountsSightings(spec), threads_, all[table].sum);
    for (size_t i = 0; i < terms[table].size(); ++i) {
      const absl::Span<const uint32_t> positions = union_.PositionsOf(i);
      all[table].terms_of_sum.push_back(
          {terms[table][i].rows.ids, {positions.begin(), positions.end()}});
    }
  }
  return all;
}

absl::StatusOr<std::vector<double>> TableSet::SumsOfSquares(absl::Span<const MergedRows> merged,
                                                            uint64_t step) const {
  std::vector<double> sums;
  for (size_t table = 0; table < tables_.size(); ++table) {
    double by_bucket[kBuckets] = {};
    const Rows rows = merged[table].rows();
    const size_t width = program_.tables(table).width();
    for (size_t i = 0; i < rows.ids.size(); ++i) {
      const double sum =
          SumOfSquares({{rows.values.data() + i * width, merged[table].weight}}, width);
      if (!std::isfinite(sum)) return Blame(table, merged[table], step);
      by_bucket[BucketOf(rows.ids[i])] += sum;
    }
    for (const uint32_t bucket : BucketsOf(program_, table)) sums.push_back(by_bucket[bucket]);
  }
  return sums;
}

absl::Status TableSet::Blame(size_t table, const MergedRows& merged, uint64_t step) const {
  const std::string name = "table " + Printable(program_.tables(table).name());
  for (const auto& [trainer, rows] : merged.parts) {
    if (!AllFinite(rows.values)) return NotFinite(name, step, trainer);
  }
  return NotFinite(name, step, std::nullopt);
}

void TableSet::PrepareUpdate(absl::Span<const MergedRows> merged, DiskReads& reads) const {
  for (size_t i = 0; i < size(); ++i)
    tables_[i]->rows.PrepareUpdate(merged[i].rows().ids, merged[i].terms_of_sum, reads);
  if (tier_) tier_->AwaitLateWrite(reads);
}

absl::Status TableSet::Apply(absl::Span<const MergedRows> merged, const Update& update) {
  for (size_t i = 0; i < tables_.size(); ++i) {
    Entry& table = *tables_[i];
    if (!merged[i].parts.empty()) {
      const UpdateRule rule = RuleFor(update.hyperparameters, table.rows.spec().group(),
                                      ++table.updates, update.sum_of_squares);
      GW_ASSIGN_OR_RETURN(const bool finite,
                          table.rows.Update(rule, table.updates, merged[i].rows(), merged[i].weight,
                                            merged[i].terms_of_sum));
      if (!finite) return Blame(i, merged[i], update.step);
    }
    if (++table.updates_of_step >= update.updates_per_step) {
      table.updates_of_step = 0;
      ++table.steps;
    }
    table.rows.Settle(table.steps);
  }
  return Annotate(KeepBudget(patience_), absl::StrCat("step ", update.step));
}

absl::Status TableSet::AppendUpdated(absl::Span<const MergedRows> merged, RowRuns& runs,
                                     Payload& payload) {
  for (uint32_t table = 0; table < size(); ++table) {
    const absl::Span<const uint64_t> ids = merged[table].rows().ids;
    if (ids.empty()) continue;
    RawVector<float> values(ids.size() * program_.tables(table).width());
    DiskReads reads;
    tables_[table]->rows.Read(ids, true, values.data(), reads);
    GW_RETURN_IF_ERROR(reads.Read());
    GW_RETURN_IF_ERROR(Deliver(reads));
    wire::RowRun& run = *runs.Add();
    run.set_table(table);
    run.set_count(ids.size());
    payload.AppendCopy(AsBytes(ids));
    payload.Append(OwningChunk(std::move(values)));
  }
  return payload.size() <= kMaxRowBytes ? absl::OkStatus() : TooManyRowsForAnExchange();
}

}  // namespace gradwire
