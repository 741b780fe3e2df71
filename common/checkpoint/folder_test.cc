#include <filesystem>

#include "common/base/testing.h"
#include "common/checkpoint/finder.h"

namespace gradwire {
namespace {

using testing::ElementsAre;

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
  *manifest.add_shards() = Must(PageWriter(folder.disk(), folder.PathOf({step, 7}), "shard-0", 1)
                                    .WriteAll(PagesOf({page, page})));
  EXPECT_OK(folder.Publish(manifest, 1));
  return manifest;
}

absl::Status ReadAll(const CheckpointFolder& folder, uint64_t step) {
  GW_ASSIGN_OR_RETURN(const v1::Manifest manifest, folder.ReadManifest({step, 7}));
  for (const PageSource pages = folder.Pages(manifest);;) {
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

TEST(FolderTest, APageMustFitTheManifest) {
  const CheckpointFolder folder(RealDisk(), testing::TempDir() + "/fit");
  Save(folder, 1, 1);
  EXPECT_ERROR(ReadAll(folder, 1), "does not fit its manifest");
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
