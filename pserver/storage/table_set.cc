#include "pserver/storage/table_set.h"

#include <algorithm>
#include <cmath>

#include "common/base/report.h"
#include "common/optimizer/hyperparameters.h"
#include "common/rows/encoding.h"
#include "common/rows/pooling.h"

namespace gradwire {

TableSet::TableSet(const v1::PserverProgram& program, uint64_t memory)
    : program_(program), memory_(memory) {
  const BufferPool pool;
  for (const v1::TableSpec& spec : program.tables())
    tables_.emplace_back(spec, pool, (1 << 20) / program.tables_size());
}

void TableSet::UseThreads(RowThreads threads) {
  threads_ = threads;
  for (Entry& table : tables_) table.rows.UseThreads(threads);
}

std::vector<v1::TableCount> TableSet::Count() const {
  std::vector<v1::TableCount> counts;
  counts.reserve(tables_.size());
  for (const Entry& table : tables_) counts.push_back(table.rows.Count());
  return counts;
}

absl::Status TableSet::CheckOwnBucket(const v1::RowPage& page) const {
  if (page.table() < size() && BucketsOf(program_, page.table()).contains(page.bucket()))
    return absl::OkStatus();
  return Invalid("bucket ", page.bucket(), " of table ", page.table(), " is not on this pserver");
}

absl::StatusOr<Payload> TableSet::Read(const wire::ReadRows& request, const Payload& ids) const {
  GW_ASSIGN_OR_RETURN(const auto wanted,
                      ParseRows(request.rows(), ids, program_, RowContents::kIds));
  size_t size = 0;
  for (const OwnedRows& rows : wanted)
    size += rows.ids.size() * program_.tables(rows.table).width();
  if (size * sizeof(float) > kMaxRowBytes)
    return Invalid("it asks for more rows than the ", FormatBytes(kMaxRowBytes), " of a response");
  RawVector<float> values(size);
  float* next = values.data();
  for (const OwnedRows& rows : wanted) {
    tables_[rows.table].rows.Read(rows.ids, request.training(), next);
    next += rows.ids.size() * program_.tables(rows.table).width();
  }
  Payload response;
  response.Append(OwningChunk(std::move(values)));
  return response;
}

absl::StatusOr<Payload> TableSet::ReadRows(v1::RowPage& page) const {
  GW_RETURN_IF_ERROR(CheckOwnBucket(page));
  const Entry& table = tables_[page.table()];
  GW_RETURN_IF_ERROR(CheckRowPage(page, table.rows.spec()));
  RowPage all;
  const size_t end = BucketsOf(program_, page.table()).end;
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
  Entry& table = tables_[header.table()];
  GW_ASSIGN_OR_RETURN(const RowPage page, RowPage::Parse(header, payload, table.rows.spec()));
  GW_RETURN_IF_ERROR(table.rows.WritePage(page));
  if (header.training()) table.updates = header.updates();
  return CheckMemory();
}

absl::Status TableSet::WritePage(const v1::TablePage& page) {
  if (page.table() >= size()) return Invalid("there is no table ", page.table());
  // Each file of a checkpoint has such a page, even that of a partition with no bucket of the
  // table.
  tables_[page.table()].updates = std::max(tables_[page.table()].updates, page.updates());
  return absl::OkStatus();
}

Page TableSet::TablePage(uint32_t table) const {
  Page page;
  page.header.mutable_table()->set_table(table);
  page.header.mutable_table()->set_updates(tables_[table].updates);
  return page;
}

// Pages go by table, then by bucket, and a bucket's rows come before its candidates.
std::optional<Page> TableSet::NextPage(const v1::StatePage& last, bool frozen) const {
  v1::RowPage next = last.rows();
  next.set_weights(true);
  next.set_training(true);
  next.set_first(last.has_rows() ? next.last() + 1 : 0);
  for (bool moves_on = last.has_rows() && next.first() == 0; next.table() < size();) {
    const Entry& table = tables_[next.table()];
    const Range buckets = BucketsOf(program_, next.table());
    if (moves_on) {
      next.set_first(0);
      next.set_candidates(!next.candidates() && CountsSightings(table.rows.spec()));
      next.set_bucket(next.bucket() + !next.candidates());
    }
    next.set_bucket(std::max<size_t>(next.bucket(), buckets.begin));
    moves_on = buckets.contains(next.bucket());
    if (!moves_on) {
      next.set_table(next.table() + 1);
      next.set_bucket(0);
      continue;
    }
    next.set_count(RowPage::Capacity(next, table.rows.spec()));
    RowPage read = table.rows.ReadPage(next, frozen);
    if (read.ids.empty()) continue;
    Page page{.payload = read.TakePayload()};
    *page.header.mutable_rows() = read.header;
    page.header.mutable_rows()->set_updates(table.updates);
    return page;
  }
  return std::nullopt;
}

absl::StatusOr<std::optional<Page>> TableSet::PageAfter(const v1::StatePage& last) const {
  if (last.has_rows()) GW_RETURN_IF_ERROR(CheckOwnBucket(last.rows()));
  return NextPage(last, false);
}

PageSource TableSet::Snapshot() {
  std::vector<uint64_t> updates;
  for (Entry& table : tables_) {
    table.rows.Freeze();
    updates.push_back(table.updates);
  }
  const auto thaw = [this](const v1::StatePage* last) {
    for (Entry& table : tables_) table.rows.ThawBelow(kBuckets).IgnoreError();
    delete last;
  };
  return [this, updates,
          last = std::shared_ptr<v1::StatePage>(new v1::StatePage,
                                                thaw)]() -> absl::StatusOr<std::optional<Page>> {
    std::optional<Page> page = NextPage(*last, true);
    // What lies before this page has been read, so its changes need no more copies.
    const uint32_t table = page ? page->header.rows().table() : size();
    for (uint32_t i = last->rows().table(); i < table; ++i)
      GW_RETURN_IF_ERROR(tables_[i].rows.ThawBelow(kBuckets));
    last->mutable_rows()->set_table(table);
    if (!page) return page;
    GW_RETURN_IF_ERROR(tables_[table].rows.ThawBelow(page->header.rows().bucket()));
    page->header.mutable_rows()->set_updates(updates[table]);
    *last = page->header;
    return page;
  };
}

absl::Status TableSet::CheckMemory() const {
  uint64_t bytes = 0;
  for (const Entry& table : tables_) bytes += table.rows.bytes();
  if (bytes <= memory_) return absl::OkStatus();
  const Table& largest =
      std::ranges::max_element(tables_, {}, [](const Entry& e) { return e.rows.bytes(); })->rows;
  return Exhausted(
      "the tables have outgrown the ", FormatBytes(memory_),
      " of --table_memory; the largest here, ", Printable(largest.spec().name()), ", takes ",
      FormatBytes(largest.bytes()), " for ", gradwire::Count(largest.Count().rows(), "row"),
      ". Raise that, use more pservers, or limit the rows with --max_rows, --expire_after or "
      "--admit_after");
}

std::vector<MergedRows> TableSet::Merge(absl::Span<const RowContribution> contributions) {
  std::vector<MergedRows> all(tables_.size());
  std::vector<std::vector<float>> weights(tables_.size());
  for (const RowContribution& contribution : contributions) {
    for (const Rows& rows : contribution.tables) {
      all[rows.table].parts.emplace_back(contribution.trainer, rows);
      weights[rows.table].push_back(contribution.weight);
    }
  }
  for (size_t table = 0; table < all.size(); ++table) {
    MergedRows& merged = all[table];
    if (merged.parts.size() == 1) merged.weight = weights[table][0];
    if (merged.parts.size() < 2) continue;
    const size_t width = program_.tables(table).width();
    const bool counted = CountsSightings(program_.tables(table));
    OwnedRows& sum = merged.sum;
    ids_.Clear();
    positions_.clear();
    for (const auto& [trainer, rows] : merged.parts) {
      positions_.resize(positions_.size() + rows.ids.size());
      ids_.Add(rows.ids, positions_.data() + positions_.size() - rows.ids.size());
    }
    sum.ids.assign(ids_.ids().begin(), ids_.ids().end());
    sum.values.assign(sum.ids.size() * width, 0);
    sum.sightings.assign(counted ? sum.ids.size() : 0, 0);
    const uint32_t* position = positions_.data();
    for (size_t part = 0; part < merged.parts.size(); ++part) {
      const Rows& rows = merged.parts[part].second;
      // A part's ids are distinct, so its ranges add to different rows.
      threads_.ForRanges(rows.ids.size(), [&](size_t first, size_t count) {
        AddRows(rows.values.data() + first * width, weights[table][part], {position + first, count},
                width, sum.values.data());
      });
      for (size_t i = 0; counted && i < rows.ids.size(); ++i) {
        uint32_t& count = sum.sightings[position[i]];
        count += std::min(rows.sightings[i], UINT32_MAX - count);
      }
      position += rows.ids.size();
    }
  }
  return all;
}

absl::StatusOr<std::vector<double>> TableSet::SumsOfSquares(absl::Span<const MergedRows> merged,
                                                            uint64_t step) const {
  std::vector<double> sums;
  for (size_t table = 0; table < tables_.size(); ++table) {
    const Range buckets = BucketsOf(program_, table);
    sums.resize(sums.size() + buckets.size());
    const Rows rows = merged[table].rows();
    const size_t width = program_.tables(table).width();
    for (size_t i = 0; i < rows.ids.size(); ++i) {
      const double sum =
          SumOfSquares({{rows.values.data() + i * width, merged[table].weight}}, width);
      if (!std::isfinite(sum)) return Blame(table, merged[table], step);
      sums[sums.size() - (buckets.end - BucketOf(rows.ids[i]))] += sum;
    }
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
    Entry& table = tables_[i];
    if (!merged[i].parts.empty()) {
      const UpdateRule rule = RuleFor(update.hyperparameters, table.rows.spec().group(),
                                      ++table.updates, update.sum_of_squares);
      GW_ASSIGN_OR_RETURN(const bool finite,
                          table.rows.Update(rule, merged[i].rows(), merged[i].weight));
      if (!finite) return Blame(i, merged[i], update.step);
    }
    table.rows.Settle(++table.clock / update.updates_per_step);
  }
  return Annotate(CheckMemory(), absl::StrCat("step ", update.step));
}

}  // namespace gradwire
