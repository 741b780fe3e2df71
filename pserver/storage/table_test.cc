// tests/simulation holds whole steps to a sequential model.

#include <cmath>
#include <map>
#include <numeric>
#include <random>
#include <set>

#include "common/base/testing.h"
#include "common/plan/transpiler.h"
#include "common/rows/encoding.h"
#include "common/rows/pooling.h"
#include "pserver/storage/table_set.h"

namespace gradwire {
namespace {

using testing::ElementsAre;

v1::Plan PlanOfTables(int tables, int pservers) {
  v1::Program program;
  for (int i = 0; i < tables; ++i) program.add_tables()->set_width(2);
  return Must(Transpile(program, {.pservers = pservers}));
}

v1::TableCount CountOf(const Table& table) {
  std::vector<uint32_t> buckets(kBuckets);
  std::iota(buckets.begin(), buckets.end(), 0);
  return table.Count(buckets);
}

TEST(BucketsTest, FollowTheDocumentedFormulas) {
  // The first number of SplitMix64 from the state 1234567, as its authors list it.
  EXPECT_EQ(HashOfId(1234567), 6457827717110365317u);
  for (const int pservers : {1, 2, 3, 7, 256, 1000}) {
    const v1::Plan plan = PlanOfTables(9, pservers);
    for (const uint32_t table : {0, 1, 8}) {
      for (uint32_t bucket = 0; bucket < kBuckets; ++bucket) {
        for (int pserver = 0; pserver < pservers; ++pserver) {
          ASSERT_EQ(HoldsBucket(plan.pservers(pserver), table, bucket),
                    int(bucket * pservers / 256 + table) % pservers == pserver);
        }
      }
    }
  }
}

TEST(BucketsTest, StridedIdsSpreadEvenly) {
  for (const uint64_t stride : {1ull, 3ull, 256ull, 1ull << 32, 1ull << 44}) {
    std::vector<int> counts(kBuckets);
    for (uint64_t i = 0; i < uint64_t{1000} * kBuckets; ++i) ++counts[BucketOf(i * stride)];
    EXPECT_THAT(counts, testing::Each(testing::AllOf(testing::Gt(850), testing::Lt(1150))));
  }
}

TEST(IdSetTest, FindsTheDistinctIdsAndSortsThemStably) {
  std::mt19937_64 random(1);
  IdSet set;
  for (const size_t count : {5000, 0, 3, 20000}) {
    std::vector<uint64_t> ids(count), expected;
    std::set<uint64_t> seen;
    for (uint64_t& id : ids) {
      id = (random() % 3000 - 1500) << (random() % 2 * 40);
      if (seen.insert(id).second) expected.push_back(id);
    }
    std::stable_sort(expected.begin(), expected.end(),
                     [](uint64_t a, uint64_t b) { return BucketOf(a) < BucketOf(b); });
    std::vector<uint32_t> positions(count);
    set.Clear();
    set.Add(absl::MakeSpan(ids).first(count / 3), positions.data());
    set.Add(absl::MakeSpan(ids).subspan(count / 3), positions.data() + count / 3);
    set.SortByBucket();
    set.Renumber(absl::MakeSpan(positions));
    EXPECT_THAT(set.ids(), testing::ElementsAreArray(expected));
    for (size_t i = 0; i < count; ++i) ASSERT_EQ(set.ids()[positions[i]], ids[i]);
  }
}

TEST(RecordMapTest, BehavesLikeAMap) {
  // All in one bucket, so that its index grows past a page.
  std::vector<uint64_t> ids;
  for (uint64_t id = 0; ids.size() < 12'000; ++id) {
    if (BucketOf(id) == BucketOf(0)) ids.push_back(id);
  }
  std::mt19937 random(2);
  RecordMap map(3, BufferPool());
  std::map<uint64_t, float> model;
  for (int i = 1; i <= 200'000; ++i) {
    const uint64_t id = ids[random() % std::min<size_t>(ids.size(), 5 + i / 10)];
    if (!model.contains(id)) {
      Must(map.FindOrInsert(id))[2] = model[id] = i;
    } else if (random() % 2 == 0) {
      map.Erase(id);
      model.erase(id);
    }
  }
  std::vector<float*> found(ids.size());
  map.Find(ids, found.data());
  for (size_t i = 0; i < ids.size(); ++i) {
    ASSERT_EQ(found[i] ? found[i][2] : 0, model.contains(ids[i]) ? model[ids[i]] : 0);
  }
  std::map<uint64_t, float> listed;
  map.ForEach(BucketOf(0), [&](uint64_t id, const float* record) { listed[id] = record[2]; });
  EXPECT_EQ(listed, model);
}

// An index of a few groups is often nearly full, so ids pass their groups and wrap around its end.
TEST(RecordMapTest, FindsEveryIdWhileIdsComeAndGoInASmallIndex) {
  std::vector<uint64_t> ids;
  for (uint64_t id = 0; ids.size() < 300; ++id) {
    if (BucketOf(id) == BucketOf(0)) ids.push_back(id);
  }
  std::mt19937 random(3);
  for (const size_t room : {8, 17, 34, 68}) {
    RecordMap map(1, BufferPool());
    std::map<uint64_t, float*> model;
    for (int turn = 0; turn < 2000; ++turn) {
      if (model.size() == room) {
        const auto gone = std::next(model.begin(), random() % room);
        map.Erase(gone->first);
        model.erase(gone);
      }
      const uint64_t id = ids[random() % ids.size()];
      float* const record = Must(map.FindOrInsert(id));
      ASSERT_EQ(model.emplace(id, record).first->second, record);
      ASSERT_EQ(map.size(BucketOf(0)), model.size());
      std::vector<float*> found(ids.size());
      map.Find(ids, found.data());
      for (size_t i = 0; i < ids.size(); ++i)
        ASSERT_EQ(found[i], model.contains(ids[i]) ? model[ids[i]] : nullptr);
    }
  }
}

TEST(RecordMapTest, GrowsEvenlyAndCostsLittle) {
  RecordMap map(16, BufferPool());
  uint64_t id = 0;
  for (; id < 400'000; ++id) ASSERT_TRUE(map.FindOrInsert(id).ok());
  // If the buckets grew together, the cost of an id would swing by a quarter. The indexes
  // outgrow their first page on the way.
  for (; id < 1'300'000; ++id) {
    ASSERT_TRUE(map.FindOrInsert(id).ok());
    if (id % 10'000 != 0) continue;
    ASSERT_NEAR(1.0 * map.bytes() / id, 64 + 17.3, 1.2);
  }
}

TEST(RecordMapTest, ASmallMapIsSmallAndItsRecordsNeverMove) {
  for (const size_t size : {1, 33, 3 << 16}) {
    RecordMap map(size, BufferPool());
    EXPECT_EQ(map.bytes(), 0);
    std::vector<float*> records;
    for (uint64_t id = 0; id < (3 << 20) / (size + 16); ++id) {
      std::fill_n(records.emplace_back(Must(map.FindOrInsert(id))), size, id);
      if (id != 7) continue;
      EXPECT_LE(map.bytes(), 2 * 8 * size * sizeof(float) + 2048);
    }
    for (uint64_t id = 0; id < records.size(); ++id) {
      ASSERT_EQ(map.Find(id), records[id]);
      ASSERT_EQ(std::count(records[id], records[id] + size, id), size);
    }
  }
}

TEST(PoolingTest, SumsMeansAndSquaresWithTheirGradients) {
  const std::vector<float> rows = {1, 2, 10, 20}, weights = {1, 3, 2, 1, -1};
  const std::vector<uint32_t> positions = {0, 1, 1, 0, 0}, ends = {2, 2, 3, 5};
  const auto pool = [&](v1::Lookup::Pooling pooling, const std::vector<float>& from) {
    std::vector<float> pooled(8, NAN);
    PoolRows({2, positions, ends, weights, pooling}, from.data(), pooled.data());
    return pooled;
  };
  EXPECT_THAT(pool(v1::Lookup::SUM, rows), ElementsAre(31, 62, 0, 0, 20, 40, 0, 0));
  EXPECT_THAT(pool(v1::Lookup::MEAN, rows), ElementsAre(7.75, 15.5, 0, 0, 10, 20, 0, 0));
  EXPECT_THAT(pool(v1::Lookup::SUM_OF_SQUARES, rows),
              ElementsAre(901, 3604, 0, 0, 400, 1600, 2, 8));
  const std::vector<float> given = {1, 2, 3, 4, 5, 6, 7, 8};
  for (const auto pooling : {v1::Lookup::SUM, v1::Lookup::MEAN, v1::Lookup::SUM_OF_SQUARES}) {
    std::vector<float> gradients(4);
    AddRowGradients({2, positions, ends, weights, pooling}, rows.data(), given.data(),
                    gradients.data());
    // Central differences are exact for a square.
    for (size_t i = 0; i < rows.size(); ++i) {
      float slope = 0;
      for (const float step : {1, -1}) {
        std::vector<float> moved = rows;
        moved[i] += step;
        const std::vector<float> pooled = pool(pooling, moved);
        for (size_t j = 0; j < given.size(); ++j) slope += step / 2 * given[j] * pooled[j];
      }
      EXPECT_EQ(gradients[i], slope);
    }
  }
}

v1::TableSpec Spec(uint32_t width) {
  v1::TableSpec spec;
  spec.set_name("t");
  spec.set_width(width);
  return spec;
}

// Reads from a table that is all in memory.
void Read(const Table& table, absl::Span<const uint64_t> ids, bool training,
          std::vector<float>& values) {
  DiskReads reads;
  table.Read(ids, training, values.data(), reads);
  EXPECT_TRUE(reads.empty());
}

TEST(TableTest, ReadsCreateNothingAndScansGoInPages) {
  v1::TableSpec spec = Spec(2);
  spec.set_uniform(1);
  Table table(spec, BufferPool());
  std::vector<uint64_t> ids;
  for (uint64_t id = UINT64_MAX; ids.size() < 5; --id) {
    if (BucketOf(id) == BucketOf(UINT64_MAX)) ids.push_back(id);
  }
  std::vector<float> initial(10), values(10, NAN);
  Read(table, ids, true, initial);
  EXPECT_EQ(std::set(initial.begin(), initial.end()).size(), 10);
  Read(table, ids, false, values);
  EXPECT_THAT(values, testing::Each(0));
  EXPECT_EQ(CountOf(table).rows(), 0);

  EXPECT_TRUE(Must(table.Update({Sgd{}, 1}, 1, {0, ids, values}, 1)));
  v1::RowPage wanted;
  wanted.set_bucket(BucketOf(ids[0]));
  wanted.set_first(ids[3]);
  wanted.set_count(2);
  wanted.set_weights(true);
  DiskReads reads;
  const RowPage page = table.ReadPage(wanted, reads);
  EXPECT_THAT(page.ids, ElementsAre(ids[3], ids[2]));
  EXPECT_THAT(page.records, ElementsAre(initial[6], initial[7], initial[4], initial[5]));
}

// Between the reads and the update of their sum, some rows may come and others go.
TEST(TableTest, AnUpdateFindsTheRowsOfItsTermsAsTheyAreNow) {
  const std::vector<uint64_t> first = {1, 2, 3}, second = {3, 4}, all = {4, 3, 2, 1};
  const std::vector<Table::Term> terms = {{first, {3, 2, 1}}, {second, {1, 0}}};
  for (const bool drops : {false, true}) {
    Table table(Spec(1), BufferPool());
    const auto add = [&](const std::vector<uint64_t>& ids, const std::vector<float>& values,
                         absl::Span<const Table::Term> of = {}) {
      ASSERT_OK(table.Update({Sgd{}, 1}, 1, {0, ids, values}, -1, of));
    };
    std::vector<float> values(4);
    add({1, 3}, {10, 30});
    Read(table, first, true, values);
    Read(table, second, true, values);
    if (drops) table.DropBucket(BucketOf(1));
    add({4}, {40});
    add(all, {4, 3, 2, 1}, terms);
    Read(table, all, false, values);
    EXPECT_THAT(values, ElementsAre(44, 33, 2, drops ? 1 : 11));
    EXPECT_EQ(CountOf(table).rows(), 4);
  }
}

TEST(TableTest, RowsThatComeBackTakeTheMemoryOfThoseThatHaveMoved) {
  Table table(Spec(4), BufferPool());
  OwnedRows rows{0, {}, RawVector<float>(4 * 50000, 1)};
  for (uint64_t id = 0; id < 50000; ++id) rows.ids.push_back(id);
  std::vector<float> first(rows.values.size()), again(rows.values.size());
  ASSERT_OK(table.Update({Sgd{}, 1}, 1, rows.view(), 1));
  Read(table, rows.ids, false, first);
  const uint64_t bytes = table.bytes();
  for (uint32_t bucket = 0; bucket < kBuckets; ++bucket) table.DropBucket(bucket);
  EXPECT_EQ(CountOf(table).rows(), 0);
  ASSERT_OK(table.Update({Sgd{}, 1}, 1, rows.view(), 1));
  Read(table, rows.ids, false, again);
  EXPECT_EQ(again, first);
  EXPECT_EQ(table.bytes(), bytes);
}

TEST(TableTest, ACappedTableStopsTakingMemory) {
  v1::TableSpec spec = Spec(4);
  spec.mutable_limits()->set_max_rows(5000);
  spec.mutable_limits()->set_admit_after(2);
  Table table(spec, BufferPool());
  OwnedRows rows{0, {}, RawVector<float>(4000, 1)};
  uint64_t bytes = 0;
  for (uint64_t step = 1; step <= 200; ++step) {
    rows.ids.clear();
    rows.sightings.clear();
    for (uint64_t i = 0; i < 1000; ++i) {
      rows.ids.push_back(1000 * step + i);
      rows.sightings.push_back(1 + i % 2);
    }
    ASSERT_OK(table.Update({Sgd{}, 1}, 1, rows.view(), 1));
    table.Settle(step);
    ASSERT_LE(std::max(CountOf(table).rows(), CountOf(table).candidates()), 5000);
    if (step == 50) bytes = table.bytes();
  }
  EXPECT_GT(CountOf(table).rows(), 4000);
  EXPECT_LT(table.bytes(), 1.1 * bytes);
}

TEST(WireTest, RefusesRowsThatDoNotFit) {
  const v1::Plan plan = PlanOfTables(1, 2);
  const auto parse = [&](uint32_t table, uint32_t count, size_t bytes, int runs = 1) {
    RowRuns list;
    for (int i = 0; i < runs; ++i) {
      list.Add()->set_table(table);
      list[i].set_count(count);
    }
    Payload payload;
    payload.AppendCopy(std::string(bytes, 0));
    // Id 0 is in bucket 226.
    return std::pair(ParseRows(list, payload, plan.pservers(1), RowContents::kGradients).status(),
                     ParseRows(list, payload, plan.pservers(0), RowContents::kGradients).status());
  };
  EXPECT_OK(parse(0, 1, 16).first);
  EXPECT_ERROR(parse(0, 1, 16).second, "id 0 is not on this pserver");
  EXPECT_ERROR(parse(1, 1, 16).first, "no table 1");
  EXPECT_ERROR(parse(0, UINT32_MAX, 16).first, "too short");
  EXPECT_ERROR(parse(0, 1, 17).first, "too long");
  EXPECT_ERROR(parse(0, 1, 32, 2).first, "out of order");
}

}  // namespace
}  // namespace gradwire
