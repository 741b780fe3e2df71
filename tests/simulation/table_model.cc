#include "tests/simulation/table_model.h"

#include <algorithm>
#include <cmath>

#include "common/rows/buckets.h"
#include "tests/simulation/rounding.h"

namespace gradwire::simulation {

std::vector<float> TableModel::Read(uint64_t id, bool training) const {
  const auto found = rows_.find(id);
  if (found != rows_.end() && !found->second.values.empty()) return found->second.values;
  const bool initial = training && spec_.limits().admit_after() <= 1;
  std::vector<float> values(spec_.width(), initial ? AsStored(spec_.constant()) : 0);
  return values;
}

void TableModel::Assign(uint64_t id, std::vector<float> values) {
  Row& row = rows_[id];
  row.first = row.second = std::vector<float>(values.size());
  for (float& value : values) value = AsStored(value);
  row.values = std::move(values);
}

float TableModel::AsStored(float value) const {
  return spec_.type() == v1::ROW_TYPE_BF16 ? RoundTo(value, 8, -133) : value;
}

void TableModel::RoundUpdate(uint64_t id, uint64_t update) {
  if (spec_.type() != v1::ROW_TYPE_BF16) return;
  const uint64_t key = RandomAt(RandomAt(~spec_.key(), update), id);
  std::vector<float>& values = rows_[id].values;
  for (size_t i = 0; i < values.size(); ++i) {
    const uint16_t noise = RandomAt(key, i / 4) >> (16 * (i % 4));
    const int unit = UnitOf(values[i], 8, -133);
    const double units = std::ldexp(std::abs(double{values[i]}), -unit);
    values[i] = std::copysign(std::ldexp(std::floor(units + noise / 65536.0), unit), values[i]);
  }
}

TableModel::Row* TableModel::See(uint64_t id, uint64_t sightings, uint64_t step) {
  Row& row = rows_[id];
  row.last_seen = step;
  row.sightings += sightings;
  if (row.values.empty() && row.sightings >= spec_.limits().admit_after()) {
    Assign(id, std::vector<float>(spec_.width(), spec_.constant()));
  }
  return row.values.empty() ? nullptr : &row;
}

void TableModel::EndStep(uint64_t step) {
  const uint64_t life = spec_.limits().expire_after(), cap = spec_.limits().max_rows();
  expiries += std::erase_if(
      rows_, [&](const auto& entry) { return life > 0 && step - entry.second.last_seen >= life; });
  // By bucket and by whether they are admitted: when each was seen, and its id.
  std::map<std::pair<uint32_t, bool>, std::vector<std::pair<uint64_t, uint64_t>>> groups;
  for (const auto& [id, row] : rows_) {
    groups[{BucketOf(id), row.values.empty()}].emplace_back(row.last_seen, id);
  }
  for (auto& [key, members] : groups) {
    const size_t share = cap / 256 + (key.first < cap % 256);
    if (cap == 0 || members.size() <= share) continue;
    std::sort(members.begin(), members.end());
    members.resize(members.size() - (share - share / 8));
    for (const auto& [seen, id] : members) evictions += rows_.erase(id);
  }
}

}  // namespace gradwire::simulation
