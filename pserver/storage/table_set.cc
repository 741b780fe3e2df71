#include "pserver/storage/table_set.h"

#include <algorithm>
#include <cmath>

#include "common/base/report.h"
#include "common/optimizer/hyperparameters.h"
#include "common/rows/pooling.h"

namespace gradwire {

TableSet::TableSet(const TableSpecs& specs, uint64_t memory)
    : memory_(memory), updates_(specs.size()) {
  const BufferPool pool;
  for (const v1::TableSpec& spec : specs)
    tables_.emplace_back(spec, pool, (1 << 20) / specs.size());
}

std::vector<v1::TableCount> TableSet::Count() const {
  std::vector<v1::TableCount> counts;
  counts.reserve(tables_.size());
  for (const Table& table : tables_) counts.push_back(table.Count());
  return counts;
}

absl::Status TableSet::Assign(const Rows& rows) {
  GW_RETURN_IF_ERROR(tables_[rows.table].Assign(rows));
  return CheckMemory();
}

absl::StatusOr<Payload> TableSet::ReadPage(v1::RowPage& page) const {
  const Table& table = tables_[page.table()];
  GW_RETURN_IF_ERROR(CheckRowPage(page, table.spec()));
  RowPage read = table.ReadPage(page);
  page = read.header;
  page.set_updates(page.training() ? updates_[page.table()] : 0);
  return read.TakePayload();
}

absl::Status TableSet::WritePage(const v1::RowPage& header, const Payload& payload) {
  Table& table = tables_[header.table()];
  GW_ASSIGN_OR_RETURN(const RowPage page, RowPage::Parse(header, payload, table.spec()));
  GW_RETURN_IF_ERROR(table.WritePage(page));
  if (header.training()) updates_[header.table()] = header.updates();
  return CheckMemory();
}

std::vector<v1::RowPage> FirstPages(const v1::TableSpec& spec, uint32_t table, Place place) {
  std::vector<v1::RowPage> pages;
  const Range buckets = place.Buckets(table);
  for (size_t bucket = buckets.begin; bucket < buckets.end; ++bucket) {
    for (int candidates = 0; candidates <= CountsSightings(spec); ++candidates) {
      v1::RowPage& page = pages.emplace_back();
      page.set_table(table);
      page.set_bucket(bucket);
      page.set_weights(true);
      page.set_training(true);
      page.set_candidates(candidates);
      page.set_count(RowPage::Capacity(page, spec));
    }
  }
  return pages;
}

PageSource TableSet::Snapshot(Place place) {
  const auto thaw = [this](std::deque<v1::RowPage>* rest) {
    for (Table& table : tables_) table.ThawBelow(kBuckets).IgnoreError();
    delete rest;
  };
  const std::shared_ptr<std::deque<v1::RowPage>> wanted(new std::deque<v1::RowPage>, thaw);
  for (size_t i = 0; i < tables_.size(); ++i) {
    tables_[i].Freeze();
    for (v1::RowPage& page : FirstPages(tables_[i].spec(), i, place)) {
      page.set_updates(updates_[i]);
      wanted->push_back(std::move(page));
    }
  }
  return [this, wanted]() -> absl::StatusOr<std::optional<Page>> {
    if (wanted->empty()) return std::nullopt;
    v1::RowPage& next = wanted->front();
    Table& table = tables_[next.table()];
    GW_RETURN_IF_ERROR(table.ThawBelow(next.bucket()));
    RowPage read = table.ReadPage(next, true);
    Page page{.payload = read.TakePayload()};
    *page.header.mutable_rows() = read.header;
    next.set_first(read.header.last() + 1);
    if (next.first() == 0) wanted->pop_front();
    if (wanted->empty() || wanted->front().table() != read.header.table())
      GW_RETURN_IF_ERROR(table.ThawBelow(kBuckets));
    return page;
  };
}

absl::Status TableSet::CheckMemory() const {
  uint64_t bytes = 0;
  for (const Table& table : tables_) bytes += table.bytes();
  if (bytes <= memory_) return absl::OkStatus();
  const Table& largest = *std::max_element(tables_.begin(), tables_.end(),
                                           [](auto& a, auto& b) { return a.bytes() < b.bytes(); });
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
    const size_t width = tables_[table].spec().width();
    const bool counted = CountsSightings(tables_[table].spec());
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
      AddRows(rows.values.data(), weights[table][part], {position, rows.ids.size()}, width,
              sum.values.data());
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
  std::vector<double> sums(tables_.size() * kBuckets);
  for (size_t table = 0; table < tables_.size(); ++table) {
    const Rows rows = merged[table].rows();
    const size_t width = tables_[table].spec().width();
    for (size_t i = 0; i < rows.ids.size(); ++i) {
      const double sum =
          SumOfSquares({{rows.values.data() + i * width, merged[table].weight}}, width);
      if (!std::isfinite(sum)) return Blame(table, merged[table], step);
      sums[table * kBuckets + BucketOf(rows.ids[i])] += sum;
    }
  }
  return sums;
}

absl::Status TableSet::Blame(size_t table, const MergedRows& merged, uint64_t step) const {
  const std::string name = "table " + Printable(tables_[table].spec().name());
  for (const auto& [trainer, rows] : merged.parts) {
    if (!AllFinite(rows.values)) return NotFinite(name, step, trainer);
  }
  return NotFinite(name, step, std::nullopt);
}

absl::Status TableSet::Apply(absl::Span<const MergedRows> merged, const Step& step) {
  for (size_t i = 0; i < tables_.size(); ++i) {
    if (!merged[i].parts.empty()) {
      const UpdateRule rule = RuleFor(step.hyperparameters, tables_[i].spec().group(),
                                      ++updates_[i], step.sum_of_squares);
      GW_ASSIGN_OR_RETURN(const bool finite,
                          tables_[i].Update(rule, merged[i].rows(), merged[i].weight));
      if (!finite) return Blame(i, merged[i], step.step);
    }
    tables_[i].Settle(step.steps_done);
  }
  return Annotate(CheckMemory(), absl::StrCat("step ", step.step));
}

}  // namespace gradwire
