#include "trainer/models/saved_tables.h"

#include <algorithm>
#include <nlohmann/json.hpp>
#include <numeric>
#include <set>

#include "absl/strings/ascii.h"
#include "common/base/fingerprint.h"
#include "common/rows/buckets.h"

namespace gradwire {
namespace {

absl::Status WritePages(const TableSource& source, uint32_t table, size_t width, bool ids_only,
                        const WriteBytes& write) {
  uint64_t rows = 0;
  GW_RETURN_IF_ERROR(ForEachPage(source.scan, table, width, ids_only, [&](const OwnedRows& page) {
    rows += page.ids.size();
    return write(ids_only ? AsBytes(absl::MakeSpan(page.ids))
                          : AsBytes(absl::MakeSpan(page.values)));
  }));
  return rows == source.rows[table] ? absl::OkStatus()
                                    : Refused("a table changed while it was being saved");
}

}  // namespace

std::map<std::string, StreamedTable> StreamTables(const v1::Program& program,
                                                  const TableSource& source) {
  std::map<std::string, StreamedTable> tables;
  for (uint32_t i = 0; i < source.rows.size(); ++i) {
    const int64_t width = program.tables(i).width();
    const auto writer = [&](bool ids_only) {
      return [=, &source](const WriteBytes& write) {
        return WritePages(source, i, width, ids_only, write);
      };
    };
    tables[program.tables(i).name()] = {source.rows[i], width, writer(true), writer(false)};
  }
  return tables;
}

std::string DescribeFeatures(const v1::Program& program) {
  using Json = nlohmann::ordered_json;
  Json inputs = Json::array();
  for (const v1::Input& input : program.inputs()) {
    Json entry = {{"name", input.name()},
                  {"type", input.list()  ? "list"
                           : input.ids() ? "ids"
                                         : "numbers"},
                  {"shape", Shape(input.shape().begin(), input.shape().end())}};
    if (input.ids()) {
      if (input.list() && program.format() == "csv") {
        entry["hash"] = "xxh3_64";
        if (!input.separators().empty()) entry["separators"] = input.separators();
      } else {
        entry["radix"] = program.format() == "criteo" ? 16 : 10;
      }
      entry["empty"] = input.list() ? "no id" : "error";
      entry["lookups"] = Json::array();
    } else {
      entry["transform"] = absl::AsciiStrToLower(v1::Input::Transform_Name(input.transform()));
      if (input.transform() == v1::Input::STANDARD_LOG) {
        entry["mean"] = input.mean();
        entry["deviation"] = input.deviation();
      }
      entry["empty"] = program.format().empty() ? Json("error") : Json(0);
    }
    std::set<std::string> derived = {input.name()};
    for (const v1::Node& node : program.nodes()) {
      const auto is_derived = [&](const std::string& name) { return derived.contains(name); };
      if (std::none_of(node.inputs().begin(), node.inputs().end(), is_derived)) continue;
      if (!node.has_lookup()) {
        derived.insert(node.output());
        continue;
      }
      const std::string pooling = v1::Lookup::Pooling_Name(node.lookup().pooling());
      entry["lookups"].push_back(
          {{"table", node.lookup().table()},
           {"pooling", input.list() ? absl::AsciiStrToLower(pooling) : "none"},
           {"unseen", 0},
           {"ids", node.inputs(0)}});
    }
    inputs.push_back(std::move(entry));
  }
  return Json{{"format", program.format()}, {"inputs", inputs}}.dump(
      -1, ' ', false, Json::error_handler_t::replace);
}

absl::Status PutInOrder(SavedTable& table) {
  const absl::Span<const uint64_t> ids = table.ids;
  if (std::adjacent_find(ids.begin(), ids.end(), std::not_fn(InSavedOrder)) == ids.end()) {
    return absl::OkStatus();
  }
  std::vector<size_t> order(ids.size());
  std::iota(order.begin(), order.end(), 0);
  std::sort(order.begin(), order.end(),
            [&](size_t a, size_t b) { return InSavedOrder(ids[a], ids[b]); });
  std::vector<uint64_t> sorted;
  std::vector<float> values;
  values.reserve(table.values.size());
  for (const size_t i : order) {
    if (!sorted.empty() && sorted.back() == ids[i]) return Invalid("id ", ids[i], " has two rows");
    sorted.push_back(ids[i]);
    const absl::Span<const float> row = table.values.subspan(i * table.width, table.width);
    values.insert(values.end(), row.begin(), row.end());
  }
  table = SavedTable::Of(table.width, std::move(sorted), std::move(values));
  return absl::OkStatus();
}

SavedTable TableOfMatrix(int64_t width, std::vector<float> values) {
  std::vector<uint64_t> ids(values.size() / width);
  std::iota(ids.begin(), ids.end(), 0);
  SavedTable table = SavedTable::Of(width, std::move(ids), std::move(values));
  GW_CHECK(PutInOrder(table).ok());
  return table;
}

bool HasSavedRow(const SavedTable& table, uint64_t id) {
  return std::binary_search(table.ids.begin(), table.ids.end(), id, InSavedOrder);
}

void ReadSavedRows(const SavedTable& table, absl::Span<const uint64_t> ids, float* values) {
  for (const uint64_t id : ids) {
    const auto found = std::lower_bound(table.ids.begin(), table.ids.end(), id, InSavedOrder);
    if (found == table.ids.end() || *found != id) {
      values = std::fill_n(values, table.width, 0.0f);
    } else {
      values = std::copy_n(&table.values[(found - table.ids.begin()) * table.width], table.width,
                           values);
    }
  }
}

}  // namespace gradwire
