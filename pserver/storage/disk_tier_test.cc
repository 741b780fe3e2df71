// Holds tables on disk to the same tables in memory.

#include <filesystem>
#include <fstream>
#include <future>

#include "pserver/storage/test_cluster.h"

namespace gradwire {
namespace {

namespace fs = std::filesystem;

TableBudget OnDisk(const std::string& name, uint64_t hot_rows) {
  return {.folder = TempPath(name), .hot_rows = hot_rows};
}

// The files have no names, so they are found through this process's descriptors.
std::vector<fs::path> FilesIn(const std::string& folder) {
  std::vector<fs::path> files;
  for (const fs::directory_entry& entry : fs::directory_iterator("/proc/self/fd")) {
    std::error_code ignored;
    if (fs::equivalent(fs::read_symlink(entry, ignored).parent_path(), folder, ignored))
      files.push_back(entry);
  }
  return files;
}

v1::Program OneTable(uint64_t expire_after = 0) {
  v1::Program program;
  program.add_tables()->set_width(8);
  program.mutable_tables(0)->mutable_limits()->set_expire_after(expire_after);
  return program;
}

// A row of OneTable has a header, its values, and room for two states.
constexpr uint64_t kRowBytes = 16 + 3 * 8 * 4;

// A read whose rows another thread gets from the disk, while the steps go on.
class LateRead {
 public:
  LateRead(const TestCluster& disk, const TestCluster& memory, const Batch& batch)
      : values_(disk.BeginRead(batch, reads_)) {
    DiskReads none;
    expected_ = *memory.BeginRead(batch, none);
  }

  void Start() { read_ = std::async(std::launch::async, &DiskReads::Read, &reads_); }

  void Finish(TestCluster& disk) {
    ASSERT_OK(read_.valid() ? read_.get() : reads_.Read());
    ASSERT_OK(disk.partitions[0].tables().Deliver(reads_));
    ASSERT_TRUE(*values_ == expected_);
  }

 private:
  DiskReads reads_;
  const std::shared_ptr<std::vector<float>> values_;
  std::vector<float> expected_;
  std::future<absl::Status> read_;
};

// A snapshot whose pages are taken a few at a time, and filled only at its end.
class SlowSnapshot {
 public:
  SlowSnapshot(TestCluster& disk, TestCluster& memory)
      : program_(disk.plan.pservers(0)),
        expected_(memory.State()),
        source_(Must(disk.partitions[0].Snapshot({}))) {}

  // Returns whether it has ended, in which case it has been checked.
  bool Advance(int pages) {
    for (; pages > 0; --pages) {
      std::optional<Page> page = Must(source_());
      if (!page) break;
      pages_.push_back(*std::move(page));
    }
    if (pages > 0) {
      TableState state;
      for (Page& page : pages_) AddPage(program_, std::move(page), state);
      EXPECT_TRUE(state == expected_);
    }
    return pages > 0;
  }

 private:
  const v1::PserverProgram& program_;
  const TableState expected_;
  const PageSource source_;
  std::vector<Page> pages_;
};

TEST(DiskTierTest, ReadsAndSnapshotsEqualThoseInMemoryWhateverHappensMeanwhile) {
  const v1::Program program = TablesOfEveryKind();
  for (const uint64_t hot_rows : {1, 60'000, 200'000}) {
    SCOPED_TRACE(hot_rows);
    std::mt19937 random(hot_rows);
    TestCluster memory(program, 1), disk(program, 1, OnDisk("equal", hot_rows));
    std::deque<LateRead> reads;
    std::optional<SlowSnapshot> snapshot;
    int snapshots = 0;
    for (int step = 0; step < 120 && !HasFailure(); ++step) {
      const Batch batch = DrawBatch(random, program, 1 + random() % 300, 3000);
      reads.emplace_back(disk, memory, batch);
      if (random() % 2 == 0) reads.back().Start();
      for (; !reads.empty() && random() % 3 != 0; reads.pop_front()) reads.front().Finish(disk);
      if (!snapshot && random() % 4 == 0) snapshot.emplace(disk, memory);
      ASSERT_OK(memory.Step(batch));
      ASSERT_OK(disk.Step(batch));
      if (snapshot && snapshot->Advance(random() % 300)) snapshot.reset(), ++snapshots;
    }
    snapshot.reset();
    EXPECT_GE(snapshots, 4);
    EXPECT_TRUE(disk.State() == memory.State());
    for (const v1::TableCount& count : disk.partitions[0].tables().Count())
      EXPECT_GT(std::min(count.disk_bytes(), count.misses()), 0);
  }
}

TEST(DiskTierTest, PagesThatAreReadAndWrittenEqualThoseInMemory) {
  const v1::Program program = TablesOfEveryKind();
  std::mt19937 random(1);
  TestCluster memory(program, 1), disk(program, 1, OnDisk("pages", 30'000));
  for (int step = 0; step < 60; ++step) {
    const Batch batch = DrawBatch(random, program, 300, 3000);
    ASSERT_OK(memory.Step(batch));
    ASSERT_OK(disk.Step(batch));
    // A page of one bucket's weights is written back a step later, and leaves the states alone.
    v1::RowPage wanted;
    wanted.set_table(step % program.tables_size());
    wanted.set_bucket(random() % kBuckets);
    wanted.set_weights(true);
    wanted.set_training(step % 2 == 0);
    wanted.set_count(1 + random() % 3);
    const Batch next = DrawBatch(random, program, 300, 3000);
    for (TestCluster* cluster : {&memory, &disk}) {
      TableSet& tables = cluster->partitions[0].tables();
      DiskReads reads;
      RowPage page = tables[wanted.table()].ReadPage(wanted, reads);
      ASSERT_OK(reads.ReadAndDeliver());
      ASSERT_OK(cluster->Step(next));
      ASSERT_OK(tables.WritePage(page.header, page.TakePayload()));
    }
  }
  EXPECT_TRUE(disk.State() == memory.State());
}

TEST(DiskTierTest, MemoryKeepsItsBudgetAndTheHotRows) {
  constexpr uint64_t kBudget = 500'000;
  const v1::Program program = OneTable();
  std::mt19937 random(2);
  TestCluster cluster(program, 1, OnDisk("budget", kBudget));
  const TableSet& tables = cluster.partitions[0].tables();
  const Batch hot = DrawBatch(random, program, 500, 1000);
  for (int step = 0; step < 100; ++step) {
    DiskReads reads;
    const auto values = cluster.BeginRead(hot, reads);
    ASSERT_TRUE(reads.empty()) << step;
    ASSERT_OK(cluster.Step(hot));
    ASSERT_OK(cluster.Step(DrawBatch(random, program, 500, 100'000'000)));
    ASSERT_LE(tables.Count()[0].bytes() - tables[0].bytes(), kBudget);
  }
  const v1::TableCount count = tables.Count()[0];
  EXPECT_EQ(count.hits(), 99 * hot[0].ids.size());
  EXPECT_EQ(count.misses(), 0);
  EXPECT_GT(count.disk_bytes(), 10 * kBudget);
}

TEST(DiskTierTest, AFloodOfRareIdsLeavesTheRowsThatAreUsedAgainInMemory) {
  const v1::Program program = OneTable();
  std::mt19937 random(7);
  TestCluster cluster(program, 1, OnDisk("flood", 500'000));
  const Batch common = DrawBatch(random, program, 1000, 1 << 30);
  DiskReads reads;
  ASSERT_OK(cluster.Step(common));
  const auto before = cluster.BeginRead(common, reads);
  for (int step = 0; step < 100; ++step)
    ASSERT_OK(cluster.Step(DrawBatch(random, program, 500, 1 << 30)));
  const auto after = cluster.BeginRead(common, reads);
  EXPECT_TRUE(reads.empty());
}

TEST(DiskTierTest, RowsThatWereFetchedAheadNeedNoDiskAndStillCountAsMisses) {
  const v1::Program program = OneTable();
  std::mt19937 random(6);
  TestCluster cluster(program, 1, OnDisk("ahead", 100'000));
  TableSet& tables = cluster.partitions[0].tables();
  const Batch cold = DrawBatch(random, program, 100, 1 << 30);
  ASSERT_OK(cluster.Step(cold));
  ASSERT_OK(cluster.Step(DrawBatch(random, program, 5000, 1 << 30)));
  DiskReads ahead;
  tables[0].PrepareRead(cold[0].ids, ahead);
  ASSERT_EQ(ahead.size(), 100);
  ASSERT_OK(ahead.Read());
  ASSERT_OK(tables.Deliver(ahead));
  for (const uint64_t hits : {0, 100}) {
    DiskReads reads;
    const auto values = cluster.BeginRead(cold, reads);
    EXPECT_TRUE(reads.empty());
    EXPECT_EQ(tables.Count()[0].hits(), hits);
    EXPECT_EQ(tables.Count()[0].misses(), 100);
  }
}

TEST(DiskTierTest, TheFileStopsGrowingUnderChurn) {
  // Without expiry the same rows are rewritten, and with it ever new ones come and go.
  for (const uint64_t expire_after : {0, 20}) {
    SCOPED_TRACE(expire_after);
    const v1::Program program = OneTable(expire_after);
    const TableBudget budget = OnDisk("churn", 300'000);
    std::mt19937 random(3);
    TestCluster cluster(program, 1, budget);
    PageSource snapshot;
    for (int step = 0; step < 600; ++step) {
      ASSERT_OK(cluster.Step(DrawBatch(random, program, 1000, expire_after ? 1 << 30 : 20'000)));
      // A snapshot holds segments back, and makes copies. These ones are never read.
      if (step % 30 == 0) snapshot = Must(cluster.partitions[0].Snapshot({}));
      if (step % 30 == 4) snapshot = nullptr;
    }
    const std::vector<fs::path> files = FilesIn(budget.folder);
    ASSERT_THAT(files, testing::SizeIs(1));
    // About 25 times the rows' size has been written.
    EXPECT_LT(fs::file_size(files[0]),
              3 * kRowBytes * cluster.partitions[0].tables().Count()[0].rows());
    EXPECT_TRUE(fs::is_empty(budget.folder));
  }
}

TEST(DiskTierTest, RowsThatTheDiskHasChangedOrLostAreAnError) {
  for (const bool loses : {false, true}) {
    const v1::Program program = OneTable();
    const TableBudget budget = OnDisk("failing", 1);
    std::mt19937 random(4);
    TestCluster cluster(program, 1, budget);
    const Batch first = DrawBatch(random, program, 500, 1 << 30);
    ASSERT_OK(cluster.Step(first));
    const fs::path file = FilesIn(budget.folder).at(0);
    if (loses) {
      fs::resize_file(file, 0);
    } else {
      std::fstream(file).seekp(kRowBytes - 1).put(1);
    }
    const absl::Status status = cluster.Step(first);
    EXPECT_ERROR(status, "--table_dir=" + budget.folder);
    // A write that was still under way may have made the file long again, with zeros before it.
    EXPECT_THAT(
        std::string(status.message()),
        testing::ContainsRegex(loses ? "cannot read rows|may be failing" : "may be failing"));
    EXPECT_EQ(cluster.Step(DrawBatch(random, program, 1, 1)), status);
  }
}

TEST(DiskTierTest, AFolderThatCannotBeUsedIsAnError) {
  std::mt19937 random(5);
  TestCluster cluster(OneTable(), 1, {.folder = "/dev/null/rows", .hot_rows = 1});
  EXPECT_ERROR(cluster.Step(DrawBatch(random, OneTable(), 1, 1)), "--table_dir=/dev/null/rows");
}

}  // namespace
}  // namespace gradwire
