#pragma once

#include <map>
#include <vector>

#include "proto/plan.pb.h"

namespace gradwire::simulation {

// A table as program.proto describes it, in the plainest way. Its new rows are constant.
class TableModel {
 public:
  struct Row {
    std::vector<float> values, first, second;
    // Until it is admitted, it has no values.
    uint64_t sightings = 0;
    uint64_t last_seen = 0;
  };

  explicit TableModel(v1::TableSpec spec) : spec_(std::move(spec)) {}

  std::vector<float> Read(uint64_t id, bool training) const;
  void Assign(uint64_t id, std::vector<float> values);
  // Null while it is not admitted.
  Row* See(uint64_t id, uint64_t sightings, uint64_t step);
  // Rounds a row that the table's `update`th update has changed, as RowType in plan.proto says.
  void RoundUpdate(uint64_t id, uint64_t update);
  void EndStep(uint64_t step);

  size_t evictions = 0, expiries = 0;

 private:
  // The nearest value that a row can hold.
  float AsStored(float value) const;

  v1::TableSpec spec_;
  std::map<uint64_t, Row> rows_;
};

}  // namespace gradwire::simulation
