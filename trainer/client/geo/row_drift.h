#pragma once

#include "absl/container/flat_hash_map.h"
#include "common/job/geo_schedule.h"
#include "trainer/client/local_model.h"

namespace gradwire {

// How far the rows of a trainer's own tables have drifted from the shared ones, in mode geo. A row
// that the trainer has updated since it last sent it has a base, which is its value before that.
class RowDrift {
 public:
  // Both must outlive it, and `model` has been loaded.
  RowDrift(LocalModel& model, const GeoSchedule& schedule);

  // Comes before the model updates these rows.
  absl::Status Touch(absl::Span<const Rows> tables);
  // Returns the base less the trainer's values, for each of a fragment's rows that has a base.
  absl::StatusOr<std::vector<OwnedRows>> Take(uint32_t fragment);
  // Keeps the shared values of some rows for the next Merge. Later ones replace earlier ones.
  void Receive(OwnedRows rows) { answer_.push_back(std::move(rows)); }
  // Gives the model those rows, and keeps on top what the trainer has learnt since Take.
  absl::Status Merge();

  // Copies of the bases, and of the rows that wait for Merge.
  std::vector<Page> Bases() const;
  std::vector<Page> Answer() const;
  // These take back such a page.
  absl::Status RestoreBases(const Page& page);
  absl::Status RestoreAnswer(const Page& page);

 private:
  // The bases of one table in one fragment.
  struct Touched {
    // Each id's place in `bases`.
    absl::flat_hash_map<uint64_t, size_t> offsets;
    RawVector<float> bases;
  };

  size_t WidthOf(uint32_t table) const { return program_.tables(table).width(); }
  Touched& TouchedOf(uint32_t table, uint64_t id);
  void AddBases(const OwnedRows& rows);
  OwnedRows SortedBases(uint32_t table, uint32_t fragment) const;
  absl::StatusOr<RawVector<float>> ReadOwn(uint32_t table, absl::Span<const uint64_t> ids);
  // The ids may be in any order. The pages say nothing of other ids.
  void AppendPages(const OwnedRows& rows, std::vector<Page>& pages) const;
  absl::StatusOr<OwnedRows> ParsePage(const Page& page) const;

  LocalModel& model_;
  const v1::PserverProgram& program_ = model_.partition().program();
  const GeoSchedule& schedule_;
  // By table, and then by fragment.
  std::vector<std::vector<Touched>> touched_;
  std::vector<OwnedRows> answer_;
};

}  // namespace gradwire
