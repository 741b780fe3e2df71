#include <filesystem>
#include <numeric>

#include "common/base/fingerprint.h"
#include "common/base/testing.h"
#include "common/checkpoint/finder.h"
#include "common/checkpoint/partition_pages.h"
#include "common/checkpoint/trainer_files.h"

namespace gradwire {
namespace {

using testing::ElementsAre;

absl::StatusOr<v1::CheckpointFile> WriteShard(const CheckpointFolder& folder, CheckpointName name,
                                              const std::string& file, std::vector<Page> pages) {
  return PageWriter(folder.disk(), folder.PathOf(name), file, 1)
      .WriteAll(PagesOf(std::move(pages)));
}

v1::Manifest Save(const CheckpointFolder& folder, uint64_t step, uint32_t tensor = 0) {
  v1::Manifest manifest;
  manifest.set_step(step);
  manifest.set_generation(7);
  manifest.add_tensors()->add_shape(2);
  v1::Block block;
  block.set_tensor(tensor);
  block.set_size(2);
  Page page{PageOf(block, 0)};
  page.payload.AppendCopy("12345678");
  *manifest.add_shards() = Must(WriteShard(folder, {step, 7}, "shard-0", {page, page}));
  EXPECT_OK(folder.Publish(manifest, 1, 3));
  return manifest;
}

absl::Status ReadAll(const CheckpointFolder& folder, uint64_t step) {
  GW_ASSIGN_OR_RETURN(const v1::Manifest manifest, folder.ReadManifest(IdOf({step, 7})));
  for (const PageSource pages = folder.Pages(manifest, {manifest.shards(0)});;) {
    GW_ASSIGN_OR_RETURN(const std::optional<Page> page, pages());
    if (!page) return absl::OkStatus();
  }
}

TEST(FolderTest, EveryChangedBitAndEveryCutIsNoticed) {
  const CheckpointFolder folder(RealDisk(), testing::TempDir() + "/bits");
  Save(folder, 5);
  for (const char* name : {"/manifest", "/shard-0"}) {
    const std::string path = folder.PathOf({5, 7}) + name, whole = Must(ReadFile(path));
    const auto read_with = [&](const std::string& bytes) {
      EXPECT_OK(WriteAll(Must(CreateFile(path)).get(), bytes, path));
      return ReadAll(folder, 5);
    };
    for (size_t bit = 0; bit < 8 * whole.size(); ++bit) {
      std::string changed = whole;
      changed[bit / 8] ^= 1 << bit % 8;
      EXPECT_ERROR(read_with(changed), name) << "bit " << bit;
      if (bit % 8 == 0) {
        EXPECT_ERROR(read_with(whole.substr(0, bit / 8)), name);
      }
    }
    EXPECT_OK(read_with(whole));
  }
}

TEST(FolderTest, AScriptsStateTakesAsManyPagesAsItNeedsAndEachIsChecked) {
  const CheckpointFolder folder(RealDisk(), testing::TempDir() + "/script");
  v1::Manifest manifest = Save(folder, 1);
  const std::string states[] = {"", "small", std::string(64 << 20, 'x') + "end"};
  for (uint32_t trainer = 0; trainer < std::size(states); ++trainer) {
    ASSERT_OK(WriteScriptState(folder, {1, 7}, trainer, 1, states[trainer]));
    ASSERT_OK(AddTrainerFiles(folder, trainer, manifest));
    const Payload read = Must(ReadScriptState(folder, manifest, trainer)).value();
    std::string joined;
    for (const Payload::Chunk& chunk : read.chunks()) absl::StrAppend(&joined, chunk.bytes);
    EXPECT_TRUE(joined == states[trainer]);
    EXPECT_EQ(read.chunks().size(), trainer);
  }
  const std::string path = folder.PathOf({1, 7}) + "/trainer-2";
  std::string bytes = Must(ReadFile(path));
  bytes.back() ^= 1;
  ASSERT_OK(WriteAll(Must(CreateFile(path)).get(), bytes, path));
  EXPECT_ERROR(ReadScriptState(folder, manifest, 2), "fails its checksum");
}

TEST(FolderTest, APageMustFitTheManifest) {
  const CheckpointFolder folder(RealDisk(), testing::TempDir() + "/fit");
  Save(folder, 1, 1);
  EXPECT_ERROR(ReadAll(folder, 1), "does not fit its manifest");
}

TEST(FolderTest, ACheckpointThatWasRemovedAsUnfinishedIsNotPublished) {
  const CheckpointFolder folder(RealDisk(), testing::TempDir() + "/late");
  v1::Manifest manifest;
  *manifest.add_shards() = Must(WriteShard(folder, {}, "shard-0", {}));
  folder.RemoveUnfinished();
  EXPECT_ERROR(folder.Publish(manifest, 1, 3), "shard-0 has been removed");
  EXPECT_THAT(Must(folder.Published()), testing::IsEmpty());
}

TEST(FolderTest, APartitionReadsOnlyItsOwnExtentsAndCutsPagesToItsBlocks) {
  const CheckpointFolder folder(RealDisk(), testing::TempDir() + "/index");
  constexpr uint32_t kSize = 1 << 20;
  std::vector<float> values(size_t{3} * kSize);
  std::iota(values.begin(), values.end(), 0);
  v1::Manifest manifest;
  manifest.add_tensors()->add_shape(values.size());
  std::vector<Page> pages;
  for (uint32_t offset = 0; offset < values.size(); offset += kSize) {
    v1::Block block;
    block.set_offset(offset);
    block.set_size(kSize);
    pages.push_back({PageOf(block, 0)});
    pages.back().payload.Append({AsBytes(absl::MakeSpan(&values[offset], kSize))});
  }
  *manifest.add_shards() = Must(WriteShard(folder, {}, "shard-0", pages));
  ASSERT_EQ(manifest.shards(0).index_size(), 3);
  const std::string path = folder.PathOf({}) + "/shard-0";
  std::string bytes = Must(ReadFile(path));
  bytes[100] ^= 1;
  ASSERT_OK(WriteFileAtomically(path, {bytes}));

  const auto read = [&](uint32_t offset) -> absl::StatusOr<std::vector<float>> {
    v1::PserverProgram partition;
    partition.add_blocks()->set_offset(offset);
    partition.mutable_blocks(0)->set_size(3);
    std::vector<float> block(3);
    for (const PageSource own = PartitionPages(folder, manifest, partition);;) {
      GW_ASSIGN_OR_RETURN(const std::optional<Page> page, own());
      if (!page) return block;
      PayloadReader(page->payload)
          .CopyTo(&block[page->header.tensor().offset() - offset], page->payload.size());
    }
  };
  EXPECT_THAT(Must(read(2 * kSize - 1)), ElementsAre(2 * kSize - 1, 2 * kSize, 2 * kSize + 1));
  EXPECT_THAT(Must(read(kSize)), ElementsAre(kSize, kSize + 1, kSize + 2));
  EXPECT_ERROR(read(kSize - 1), "fails its checksum");

  // With no index, as in format 1, it pauses after each large page that it has no use for.
  *manifest.mutable_shards(0) = Must(WriteShard(folder, {}, "shard-1", pages));
  manifest.mutable_shards(0)->clear_index();
  const v1::PserverProgram empty;
  int pauses = 0;
  for (const PageSource own = PartitionPages(folder, manifest, empty); Must(own());) ++pauses;
  EXPECT_EQ(pauses, 3);
}

TEST(FolderTest, KeepsThreeAndTouchesNothingElse) {
  const CheckpointFolder folder(RealDisk(), testing::TempDir() + "/kept");
  for (const char* name : {"notes.txt", "step-1/manifest", "finished-run"})
    EXPECT_OK(folder.Touch(name));
  for (const uint64_t step : {9, 1, 2, 3, 4}) Save(folder, step);
  folder.RemoveMarks();
  using Name = CheckpointName;
  EXPECT_THAT(Must(folder.Published()),
              ElementsAre(Name{9, 7}, Name{4, 7}, Name{3, 7}, Name{2, 7}));
  for (const char* name : {"notes.txt", "step-1/manifest", "finished-run"})
    EXPECT_TRUE(Must(folder.Has(name))) << name;
}

TEST(FolderTest, WhatCannotBeLookedAtIsNeitherMissingNorRemoved) {
  const CheckpointFolder folder(RealDisk(), testing::TempDir() + "/unreadable");
  Save(folder, 1);
  Save(folder, 2);
  for (const char* name : {"/shard-0", "/manifest"}) {
    // A link to itself fails with ELOOP, which stands here for EIO or ESTALE.
    const std::string path = folder.PathOf({2, 7}) + name;
    std::filesystem::remove(path);
    std::filesystem::create_symlink(path, path);
    EXPECT_ERROR(ReadAll(folder, 2), "cannot read");
    EXPECT_FALSE(absl::IsDataLoss(ReadAll(folder, 2)));
  }
  EXPECT_ERROR(CheckpointFinder(folder, nullptr).Newest(), "cannot read");
  folder.RemoveUnfinished();
  Save(folder, 3);
  EXPECT_TRUE(std::filesystem::exists(folder.PathOf({2, 7})));
}

}  // namespace
}  // namespace gradwire
