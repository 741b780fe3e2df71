// Holds chains of incremental checkpoints to whole snapshots of the same steps.

#include <filesystem>
#include <numeric>

#include "common/checkpoint/chain.h"
#include "common/checkpoint/finder.h"
#include "common/checkpoint/partition_pages.h"
#include "pserver/storage/snapshot_sink.h"
#include "pserver/storage/test_cluster.h"

namespace gradwire {
namespace {

namespace fs = std::filesystem;
using testing::ElementsAre;

constexpr uint64_t kGeneration = 7;

// Trains on random batches, and takes checkpoints as a lead and its pservers do.
class Job {
 public:
  explicit Job(const std::string& name, int pservers = 2, v1::Program tables = TablesOfEveryKind())
      : program(std::move(tables)), folder(RealDisk(), TempPath(name)) {
    cluster = std::make_unique<TestCluster>(program, pservers);
  }

  void Train(int ids) {
    ASSERT_OK(cluster->Step(DrawBatch(random, program, ids, 4000)));
    ++steps;
  }

  // `ids_meanwhile` are trained in one more step, while the files are being written.
  v1::Manifest Save(size_t kept = 100, int ids_meanwhile = 0) {
    states[steps] = cluster->State();
    v1::Manifest manifest;
    manifest.set_step(steps);
    manifest.set_generation(kGeneration);
    *manifest.mutable_tables() = cluster->plan.trainer().tables();
    wire::Snapshot request;
    request.set_steps(steps);
    request.set_writer(0);
    if (const auto parent = ChooseParent(folder, cluster->plan.trainer(), steps))
      *request.mutable_parent() = IdOf(*parent);
    std::vector<SnapshotSink> sinks(cluster->partitions.size());
    std::vector<PageSource> sources;
    for (uint32_t i = 0; i < sinks.size(); ++i) {
      request.set_writer(i);
      sources.push_back(
          Must(sinks[i].Begin(cluster->partitions[i], request, {&folder, i, i, kGeneration, 1})));
    }
    if (ids_meanwhile > 0) Train(ids_meanwhile);
    for (size_t i = 0; i < sinks.size(); ++i) {
      while (std::optional<Page> page = Must(sources[i]())) EXPECT_OK(sinks[i].Add(*page));
      const wire::Response shard = Must(sinks[i].Close());
      *manifest.add_shards() = shard.file();
      if (shard.has_parent()) *manifest.mutable_elapsed() = shard.elapsed();
    }
    if (!manifest.elapsed().empty()) {
      EXPECT_OK(BuildOn(folder, NameOf(request.parent()), manifest));
    }
    EXPECT_OK(folder.Publish(manifest, 1, kept));
    return manifest;
  }

  absl::StatusOr<std::unique_ptr<TestCluster>> Load(const v1::Manifest& manifest, int pservers,
                                                    const TableBudget& budget = {}) const {
    auto loaded = std::make_unique<TestCluster>(program, pservers, budget);
    for (Partition& partition : loaded->partitions) {
      for (const PageSource pages = PartitionPages(folder, manifest, partition.program());;) {
        GW_ASSIGN_OR_RETURN(const std::optional<Page> page, pages());
        if (!page) break;
        GW_RETURN_IF_ERROR(partition.Write(page->header, page->payload));
      }
      partition.tables().MarkCheckpoint(NameOf(manifest));
    }
    return loaded;
  }

  // The steps of the newest checkpoint that is whole, whose state is checked, and how many were
  // tried before it.
  absl::StatusOr<std::pair<uint64_t, int>> Resume() const {
    // Another process may spell the folder's path in another way.
    CheckpointFinder finder({RealDisk(), folder.path() + "/."}, [](const std::string&) {});
    for (int failures = 0;; ++failures) {
      GW_ASSIGN_OR_RETURN(const std::optional<v1::Manifest> manifest, finder.Newest());
      if (!manifest) return Refused("there is no checkpoint");
      const auto loaded = Load(*manifest, 3);
      if (loaded.ok()) {
        EXPECT_TRUE((*loaded)->State() == states.at(manifest->step()));
        return std::pair(manifest->step(), failures);
      }
      if (!absl::IsDataLoss(loaded.status())) return loaded.status();
      finder.Reject(*manifest, loaded.status());
    }
  }

  std::vector<uint64_t> PublishedSteps() const {
    std::vector<uint64_t> all;
    for (const CheckpointName name : Must(folder.Published())) all.push_back(name.step);
    return all;
  }

  const v1::Program program;
  const CheckpointFolder folder;
  std::mt19937 random{1};
  std::unique_ptr<TestCluster> cluster;
  uint64_t steps = 0;
  // Of each checkpoint, by its steps.
  std::map<uint64_t, TableState> states;
};

// Changes a file in place, so that all its links have the damage. A second call mends it.
void Flip(const std::string& path) {
  std::string bytes = Must(ReadFile(path));
  bytes[bytes.size() - 3] ^= 1;
  ASSERT_OK(WriteAll(Must(CreateFile(path)).get(), bytes, path));
}

// The ids below `limit` that lie in these buckets, in their saved order.
OwnedRows RowsIn(Range buckets, uint64_t limit, size_t width, float gradient) {
  OwnedRows rows{0};
  for (uint64_t id = 0; id < limit; ++id) {
    if (buckets.contains(BucketOf(id))) rows.ids.push_back(id);
  }
  std::ranges::sort(rows.ids, InSavedOrder);
  rows.sightings.assign(rows.ids.size(), 1);
  rows.values.assign(rows.ids.size() * width, gradient);
  return rows;
}

v1::Program TableOfWidth(int width) {
  v1::Program program = TablesOfEveryKind();
  program.mutable_tables()->DeleteSubrange(1, program.tables_size() - 1);
  program.mutable_tables(0)->set_width(width);
  return program;
}

TEST(IncrementsTest, BucketsOfSeveralPagesAndTablesOfSeveralStripesResumeWhole) {
  // A page has 127 of the wide rows, and their buckets about 400. The narrow ones make 8 stripes.
  for (const auto& [width, buckets] : {std::pair(8192, Range{7, 9}), {1, {0, kBuckets}}}) {
    SCOPED_TRACE(width);
    Job job(absl::StrCat("width-", width), 1, TableOfWidth(width));
    for (const uint64_t limit : {100'000, 40'000, 3'000}) {
      ASSERT_OK(job.cluster->Step({RowsIn(buckets, limit, width, 1.0f / limit)}));
      ++job.steps;
      const uint64_t rows = job.cluster->partitions[0].tables().Count()[0].rows();
      const v1::Manifest manifest = job.Save(100, 20);
      EXPECT_EQ(manifest.ancestors().empty(), limit == 100'000);
      const TableState& state = job.states[manifest.step()];
      EXPECT_EQ(state.size(), rows);
      EXPECT_TRUE(Must(job.Load(manifest, 2))->State() == state);
    }
  }
}

TEST(IncrementsTest, EveryChainHasTheStateOfItsStepOnAnyCluster) {
  Job job("chains");
  int increments = 0, bases = 0, longest = 0;
  for (int turn = 0; turn < 45 && !HasFailure(); ++turn) {
    SCOPED_TRACE(turn);
    for (int i = 0, count = 1 + job.random() % 3; i < count; ++i)
      job.Train(turn % 20 == 0 ? 2000 : 1 + job.random() % 60);
    const bool resumes = turn % 3 == 2;
    const v1::Manifest manifest = job.Save(2, resumes ? 0 : 50);
    ++(manifest.ancestors().empty() ? bases : increments);
    longest = std::max(longest, manifest.ancestors_size());
    const TableBudget disk{.folder = TempPath("rows"), .hot_rows = 100'000};
    std::unique_ptr<TestCluster> loaded =
        Must(job.Load(manifest, 1 + turn % 4, turn % 2 ? disk : TableBudget()));
    EXPECT_TRUE(loaded->State() == job.states[manifest.step()]);
    if (resumes) job.cluster = std::move(loaded);
  }
  EXPECT_GE(increments, 30);
  EXPECT_GE(bases, 3);
  EXPECT_GE(longest, 8);
}

TEST(IncrementsTest, APartitionThatHasLostTrackWritesAllItsRowsAndRemovesTheOthers) {
  Job job("mixed");
  job.Train(3000);
  job.Save();
  for (int i = 0; i < 3; ++i) job.Train(60);
  job.cluster->partitions[1].tables().MarkCheckpoint({});
  const v1::Manifest manifest = job.Save();
  EXPECT_EQ(manifest.shards(0).name(), "changes-0");
  EXPECT_EQ(manifest.shards(1).name(), "shard-1");
  EXPECT_EQ(Must(job.Resume()).first, 4);
}

TEST(IncrementsTest, DamageAtAnyLinkLeadsToTheOneBefore) {
  Job job("damage");
  job.Train(3000);
  v1::Manifest last = job.Save(1);
  for (int i = 0; i < 4; ++i) {
    job.Train(30);
    last = job.Save(1);
  }
  ASSERT_EQ(last.ancestors_size(), 4);
  ASSERT_THAT(job.PublishedSteps(), ElementsAre(5));
  for (uint64_t step = 1; step <= 5; ++step) {
    for (const char* file : {"manifest", step == 1 ? "shard-1" : "changes-1"}) {
      const std::string path = job.folder.PrefixOf(IdOf({step, kGeneration}, NameOf(last))) + file;
      SCOPED_TRACE(path);
      Flip(path);
      if (step == 1) {
        EXPECT_ERROR(job.Resume(), "is damaged");
      } else {
        // The error names the link, so the ones between are not tried.
        EXPECT_THAT(Must(job.Resume()), testing::Pair(step - 1, testing::Le(1)));
      }
      Flip(path);
    }
  }
  fs::remove(job.folder.PrefixOf(IdOf({3, kGeneration}, NameOf(last))) + "changes-0");
  EXPECT_EQ(Must(job.Resume()).first, 2);
}

TEST(IncrementsTest, OneOfThoseKeptHasAnotherBase) {
  Job job("kept");
  v1::Manifest last;
  for (const int ids : {3000, 30, 8000, 30, 30, 30, 30}) {
    job.Train(ids);
    last = job.Save(3);
  }
  ASSERT_EQ(last.ancestors(0).step(), 3);
  EXPECT_THAT(job.PublishedSteps(), ElementsAre(7, 6, 2));
  Flip(job.folder.PrefixOf(IdOf({3, kGeneration}, NameOf(last))) + "shard-0");
  EXPECT_EQ(Must(job.Resume()).first, 2);
}

TEST(IncrementsTest, NothingBuildsOnAChainWhoseBaseHasBeenCutShort) {
  Job job("cut", 1);
  job.Train(3000);
  const v1::Manifest base = job.Save();
  job.Train(10);
  const v1::Manifest parent = job.Save();
  fs::resize_file(job.folder.PrefixOf(base) + "shard-0", base.shards(0).bytes() - 1);
  v1::Manifest child;
  child.set_step(3);
  fs::create_directory(job.folder.PathOf(NameOf(child)));
  EXPECT_ERROR(BuildOn(job.folder, NameOf(parent), child), "a part of step 1 is missing");
}

TEST(IncrementsTest, AFileThatShrinksWhileAServerReadsItIsOnlyDamaged) {
  Job job("shrinks", 1);
  job.Train(3000);
  const v1::Manifest base = job.Save();
  const CheckpointFolder followed(CopyingDisk(), job.folder.path());
  const PageSource pages = ChainPages(followed, base);
  fs::resize_file(job.folder.PrefixOf(base) + "shard-0", 0);
  EXPECT_ERROR(pages(), "shard-0 was cut short");
}

TEST(IncrementsTest, AChainEndsOnceItsIncrementsAreTwiceItsBase) {
  Job job("bounded", 1);
  job.Train(3000);
  const uint64_t base = job.Save(1).shards(0).bytes();
  std::vector<uint64_t> increments;
  for (int i = 0; i < 100; ++i) {
    job.Train(100);
    const v1::Manifest manifest = job.Save(1);
    if (manifest.ancestors().empty()) break;
    increments.push_back(manifest.shards(0).bytes());
  }
  ASSERT_THAT(increments, testing::SizeIs(testing::Gt(3)));
  const uint64_t sum = std::accumulate(increments.begin(), increments.end(), uint64_t{0});
  EXPECT_LT(sum - increments.back(), 2 * base);
  EXPECT_GE(sum, 2 * base);
  EXPECT_LT(increments.size(), 100);
}

TEST(IncrementsTest, AParentThatIsGoneIsNoParent) {
  Job job("gone");
  job.Train(3000);
  const v1::Manifest base = job.Save();
  fs::remove_all(job.folder.PathOf(NameOf(base)));
  v1::Manifest child;
  EXPECT_TRUE(absl::IsDataLoss(BuildOn(job.folder, NameOf(base), child).status()));
  job.Train(30);
  EXPECT_THAT(job.Save().ancestors(), testing::IsEmpty());
}

}  // namespace
}  // namespace gradwire
