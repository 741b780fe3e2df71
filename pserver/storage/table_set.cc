#include "pserver/storage/table_set.h"

#include <algorithm>
#include <cmath>

#include "common/base/fingerprint.h"
#include "common/base/report.h"
#include "common/optimizer/hyperparameters.h"
#include "common/rows/encoding.h"

namespace gradwire {

Payload RowsRead::AsPayload() const {
  Payload payload;
  payload.Append({AsBytes(absl::MakeConstSpan(*values)), values});
  return payload;
}

TableSet::TableSet(const v1::PserverProgram& program, uint64_t memory)
    : program_(program), memory_(memory) {
  const BufferPool pool;
  for (const v1::TableSpec& spec : program.tables())
    tables_.push_back(std::make_shared<Entry>(spec, pool, (1 << 20) / program.tables_size()));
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

absl::StatusOr<RowsRead> TableSet::Read(const wire::ReadRows& request, const Payload& ids) const {
  GW_ASSIGN_OR_RETURN(auto wanted, ParseRows(request.rows(), ids, program_, RowContents::kIds));
  size_t size = 0;
  for (const OwnedRows& rows : wanted)
    size += rows.ids.size() * program_.tables(rows.table).width();
  if (size * sizeof(float) > kMaxRowBytes)
    return Invalid("it asks for more rows than the ", FormatBytes(kMaxRowBytes), " of a response");
  const auto values = std::make_shared<RawVector<float>>(size);
  float* next = values->data();
  for (const OwnedRows& rows : wanted) {
    tables_[rows.table]->rows.Read(rows.ids, request.training(), next);
    next += rows.ids.size() * program_.tables(rows.table).width();
  }
  return RowsRead{std::move(wanted), values};
}

absl::StatusOr<Payload> TableSet::ReadRows(v1::RowPage& page) const {
  GW_RETURN_IF_ERROR(CheckOwnBucket(page));
  const Entry& table = *tables_[page.table()];
  GW_RETURN_IF_ERROR(CheckRowPage(page, table.rows.spec()));
  RowPage all;
  const size_t end = RangeFrom(program_, page.table(), page.bucket()).end;
  for (v1::RowPage rest = page; rest.bucket() < end && rest.count() > 0;) {
    all.Append(table.rows.ReadPage(rest));
    rest.set_bucket(rest.bucket() + 1);
    rest.set_first(0);
    rest.set_count(page.count() - all.ids.size());
  }
  page.set_count(all.ids.size());
  page.set_updates(page.training() ? table.updates : 0);
  return all.TakePayload();
}

absl::Status TableSet::WritePage(const v1::RowPage& header, const Payload& payload) {
  GW_RETURN_IF_ERROR(CheckOwnBucket(header));
  Entry& table = *tables_[header.table()];
  GW_ASSIGN_OR_RETURN(const RowPage page, RowPage::Parse(header, payload, table.rows.spec()));
  GW_RETURN_IF_ERROR(table.rows.WritePage(page));
  if (header.training()) table.updates = header.updates();
  return CheckMemory();
}

absl::Status TableSet::WritePage(const v1::TablePage& page) {
  if (page.table() >= size()) return Invalid("there is no table ", page.table());
  // Each file of a checkpoint has such a page, even that of a partition with no bucket of the
  // table.
  tables_[page.table()]->updates = std::max(tables_[page.table()]->updates, page.updates());
  return absl::OkStatus();
}

Page TableSet::TablePage(uint32_t table) const {
  Page page;
  page.header.mutable_table()->set_table(table);
  page.header.mutable_table()->set_updates(tables_[table]->updates);
  return page;
}

Page TableSet::WholePage(v1::RowPage from, bool frozen) const {
  const Entry& table = *tables_[from.table()];
  from.set_weights(true);
  from.set_training(true);
  from.set_updates(table.updates);
  from.set_count(RowPage::Capacity(from, table.rows.spec()));
  RowPage read = table.rows.ReadPage(from, frozen);
  Page page{.payload = read.TakePayload()};
  *page.header.mutable_rows() = read.header;
  return page;
}

absl::StatusOr<Page> TableSet::ReadWholePage(const v1::RowPage& from) const {
  GW_RETURN_IF_ERROR(CheckOwnBucket(from));
  return WholePage(from, false);
}

// Pages go by table, then by bucket, and a bucket's rows come before its candidates.
std::optional<Page> TableSet::NextPage(const v1::StatePage& last) const {
  v1::RowPage next = last.rows();
  next.set_first(last.has_rows() ? next.last() + 1 : 0);
  for (bool moves_on = last.has_rows() && next.first() == 0; next.table() < size();) {
    if (moves_on) {
      next.set_first(0);
      next.set_candidates(!next.candidates() && CountsSightings(program_.tables(next.table())));
      next.set_bucket(next.bucket() + !next.candidates());
    }
    const Range buckets = RangeFrom(program_, next.table(), next.bucket());
    next.set_bucket(std::max<size_t>(next.bucket(), buckets.begin));
    moves_on = buckets.contains(next.bucket());
    if (!moves_on) {
      next.set_table(next.table() + 1);
      next.set_bucket(0);
    } else if (Page page = WholePage(next, true); page.header.rows().count() > 0) {
      return page;
    }
  }
  return std::nullopt;
}

PageSource TableSet::Snapshot() {
  std::vector<uint64_t> updates;
  for (const auto& table : tables_) {
    table->rows.Freeze();
    updates.push_back(table->updates);
  }
  const auto thaw = [this](const v1::StatePage* last) {
    for (const auto& table : tables_) table->rows.ThawBelow(kBuckets).IgnoreError();
    delete last;
  };
  return [this, updates,
          last = std::shared_ptr<v1::StatePage>(new v1::StatePage,
                                                thaw)]() -> absl::StatusOr<std::optional<Page>> {
    std::optional<Page> page = NextPage(*last);
    // What lies before this page has been read, so its changes need no more copies.
    const uint32_t table = page ? page->header.rows().table() : size();
    for (uint32_t i = last->rows().table(); i < table; ++i)
      GW_RETURN_IF_ERROR(tables_[i]->rows.ThawBelow(kBuckets));
    last->mutable_rows()->set_table(table);
    if (!page) return page;
    GW_RETURN_IF_ERROR(tables_[table]->rows.ThawBelow(page->header.rows().bucket()));
    page->header.mutable_rows()->set_updates(updates[table]);
    *last = page->header;
    return page;
  };
}

absl::Status TableSet::CheckMemory() const {
  uint64_t bytes = 0;
  for (const auto& table : tables_) bytes += table->rows.bytes();
  if (bytes <= memory_) return absl::OkStatus();
  const std::vector<v1::TableCount> counts = Count();
  const auto largest = std::ranges::max_element(counts, {}, &v1::TableCount::bytes);
  return Exhausted(
      "the tables have outgrown the ", FormatBytes(memory_),
      " of --table_memory; the largest here, ",
      Printable(program_.tables(largest - counts.begin()).name()), ", takes ",
      FormatBytes(largest->bytes()), " for ", gradwire::Count(largest->rows(), "row"),
      ". Raise that, use more pservers, or limit the rows with --max_rows, --expire_after or "
      "--admit_after");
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
  return Annotate(CheckMemory(), absl::StrCat("step ", update.step));
}

}  // namespace gradwire
