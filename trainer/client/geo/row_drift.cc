#include "trainer/client/geo/row_drift.h"

#include <algorithm>

#include "common/rows/buckets.h"

namespace gradwire {

RowDrift::RowDrift(LocalModel& model, const GeoSchedule& schedule)
    : model_(model),
      schedule_(schedule),
      touched_(program_.tables_size(), std::vector<Touched>(schedule.fragments())) {}

RowDrift::Touched& RowDrift::TouchedOf(uint32_t table, uint64_t id) {
  return touched_[table][schedule_.FragmentOfBucket(BucketOf(id))];
}

absl::StatusOr<RawVector<float>> RowDrift::ReadOwn(uint32_t table, absl::Span<const uint64_t> ids) {
  RawVector<float> values(ids.size() * WidthOf(table));
  GW_RETURN_IF_ERROR(model_.ReadRows({{table, ids, values.data()}}, true));
  return values;
}

void RowDrift::AddBases(const OwnedRows& rows) {
  const size_t width = WidthOf(rows.table);
  for (size_t i = 0; i < rows.ids.size(); ++i) {
    auto& [offsets, bases] = TouchedOf(rows.table, rows.ids[i]);
    offsets[rows.ids[i]] = bases.size();
    bases.insert(bases.end(), rows.values.data() + i * width, rows.values.data() + (i + 1) * width);
  }
}

absl::Status RowDrift::Touch(absl::Span<const Rows> tables) {
  for (const Rows& rows : tables) {
    OwnedRows fresh{rows.table};
    for (const uint64_t id : rows.ids) {
      if (!TouchedOf(rows.table, id).offsets.contains(id)) fresh.ids.push_back(id);
    }
    GW_ASSIGN_OR_RETURN(fresh.values, ReadOwn(rows.table, fresh.ids));
    AddBases(fresh);
  }
  return absl::OkStatus();
}

OwnedRows RowDrift::SortedBases(uint32_t table, uint32_t fragment) const {
  const auto& [offsets, bases] = touched_[table][fragment];
  std::vector<std::tuple<uint32_t, uint64_t, const float*>> order;
  order.reserve(offsets.size());
  for (const auto& [id, offset] : offsets) order.emplace_back(BucketOf(id), id, &bases[offset]);
  std::ranges::sort(order);
  OwnedRows rows{table};
  for (const auto& [bucket, id, base] : order) {
    rows.ids.push_back(id);
    rows.values.insert(rows.values.end(), base, base + WidthOf(table));
  }
  return rows;
}

absl::StatusOr<std::vector<OwnedRows>> RowDrift::Take(uint32_t fragment) {
  std::vector<OwnedRows> differences;
  for (uint32_t table = 0; table < touched_.size(); ++table) {
    OwnedRows rows = SortedBases(table, fragment);
    touched_[table][fragment] = {};
    GW_ASSIGN_OR_RETURN(const RawVector<float> own, ReadOwn(table, rows.ids));
    std::ranges::transform(rows.values, own, rows.values.begin(), std::minus());
    if (!rows.ids.empty()) differences.push_back(std::move(rows));
  }
  return differences;
}

absl::Status RowDrift::Merge() {
  for (OwnedRows& rows : std::exchange(answer_, {})) {
    const size_t width = WidthOf(rows.table);
    GW_ASSIGN_OR_RETURN(const RawVector<float> own, ReadOwn(rows.table, rows.ids));
    for (size_t i = 0; i < rows.ids.size(); ++i) {
      auto& [offsets, bases] = TouchedOf(rows.table, rows.ids[i]);
      const auto found = offsets.find(rows.ids[i]);
      for (size_t j = 0; found != offsets.end() && j < width; ++j) {
        float& value = rows.values[i * width + j];
        value += own[i * width + j] - std::exchange(bases[found->second + j], value);
      }
    }
    std::vector<Page> pages;
    AppendPages(rows, pages);
    for (const Page& page : pages)
      GW_RETURN_IF_ERROR(model_.partition().Write(page.header, page.payload));
  }
  return absl::OkStatus();
}

void RowDrift::AppendPages(const OwnedRows& rows, std::vector<Page>& pages) const {
  TableContents given{{}, rows.ids, rows.values};
  given.header.set_table(rows.table);
  given.header.set_weights(true);
  given.header.set_changes(true);
  const RowPage sorted = SortRows(given, program_.tables(rows.table));
  for (const Page& page : CutIntoPages({given.header, sorted.ids, sorted.records}, program_)) {
    if (page.header.rows().count() > 0) pages.push_back({page.header, page.payload.Copy()});
  }
}

absl::StatusOr<OwnedRows> RowDrift::ParsePage(const Page& page) const {
  const v1::RowPage& header = page.header.rows();
  if (header.table() >= touched_.size() || !header.weights() || header.training())
    return Invalid("a page of table ", header.table(), " does not fit the model");
  GW_ASSIGN_OR_RETURN(RowPage rows,
                      RowPage::Parse(header, page.payload, program_.tables(header.table())));
  return OwnedRows{header.table(), std::move(rows.ids), std::move(rows.records)};
}

std::vector<Page> RowDrift::Bases() const {
  std::vector<Page> pages;
  for (uint32_t table = 0; table < touched_.size(); ++table) {
    for (uint32_t fragment = 0; fragment < schedule_.fragments(); ++fragment)
      AppendPages(SortedBases(table, fragment), pages);
  }
  return pages;
}

std::vector<Page> RowDrift::Answer() const {
  std::vector<Page> pages;
  for (const OwnedRows& rows : answer_) AppendPages(rows, pages);
  return pages;
}

absl::Status RowDrift::RestoreBases(const Page& page) {
  GW_ASSIGN_OR_RETURN(const OwnedRows rows, ParsePage(page));
  AddBases(rows);
  return absl::OkStatus();
}

absl::Status RowDrift::RestoreAnswer(const Page& page) {
  GW_ASSIGN_OR_RETURN(OwnedRows rows, ParsePage(page));
  Receive(std::move(rows));
  return absl::OkStatus();
}

}  // namespace gradwire
