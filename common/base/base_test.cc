#include <atomic>
#include <filesystem>

#include "common/base/file.h"
#include "common/base/flags.h"
#include "common/base/outcome.h"
#include "common/base/payload.h"
#include "common/base/random.h"
#include "common/base/report.h"
#include "common/base/testing.h"
#include "common/base/thread_pool.h"

namespace gradwire {
namespace {

struct FlagSetTest : testing::Test {
  FlagSetTest() {
    flags.Add("batch_size", &batch_size, "Samples.");
    flags.Add("shuffle", &shuffle, "Order.");
    flags.Add("timeout", &timeout, "Patience.");
    flags.Add("steps", &steps, "Length.");
    flags.AcceptCommand(&command);
  }

  FlagSet flags{"tool", "Usage: tool"};
  int batch_size = 8;
  bool shuffle = true;
  absl::Duration timeout;
  std::optional<int64_t> steps;
  std::vector<std::string> command;
};

TEST_F(FlagSetTest, ReadsEveryForm) {
  ASSERT_OK(flags.Read({"--batch-size", "3", "--noshuffle", "--timeout=1m30s", "--", "a", "--b"}));
  EXPECT_EQ(batch_size, 3);
  EXPECT_FALSE(shuffle);
  EXPECT_EQ(timeout, absl::Seconds(90));
  EXPECT_EQ(steps, std::nullopt);
  EXPECT_THAT(command, testing::ElementsAre("a", "--b"));
  EXPECT_TRUE(flags.Has("batch_size"));
  EXPECT_FALSE(flags.Has("steps"));
}

TEST_F(FlagSetTest, NamesWhatIsWrong) {
  EXPECT_ERROR(flags.Read({"--batchsize=3"}), "did you mean --batch_size?");
  EXPECT_ERROR(flags.Read({"--batch_size=3.5"}), "--batch_size needs a whole number, not '3.5'");
  EXPECT_ERROR(flags.Read({"--steps", "--shuffle"}), "--steps needs a whole number");
  EXPECT_ERROR(flags.Read({"--timeout=30"}), "such as 30s");
  EXPECT_ERROR(flags.Read({"--nosteps"}), "unknown flag --nosteps");
  EXPECT_ERROR(flags.Read({"lenet"}), "unexpected argument 'lenet'");
}

TEST_F(FlagSetTest, HelpShowsDefaults) {
  EXPECT_THAT(flags.Help(), testing::HasSubstr("--batch_size        Samples. [8]"));
}

TEST(PayloadTest, ReadsAcrossChunks) {
  Payload payload;
  for (const char* text : {"ab", "", "cde", "fgh"}) payload.AppendCopy(text);
  PayloadReader reader(payload);
  reader.Skip(1);
  const Payload middle = reader.Take(5);
  std::string text(5, ' ');
  PayloadReader(middle).CopyTo(text.data(), 5);
  EXPECT_EQ(text, "bcdef");
  EXPECT_EQ(reader.remaining(), 2u);
}

TEST(FileTest, AtomicWriteMakesFoldersAndFollowsLinks) {
  const std::string path = TempPath("a/b/file"), link = TempPath("a/link");
  ASSERT_OK(WriteFileAtomically(path, {"old"}));
  std::filesystem::create_symlink(path, link);
  ASSERT_OK(WriteFileAtomically(link, {"ne", "w"}));
  EXPECT_EQ(Must(ReadFile(path)), "new");
  EXPECT_ERROR(ReadFile(path, 2), "larger than 2 bytes");
  EXPECT_ERROR(CheckWritable(TempPath("a")), "it is a folder");
  EXPECT_ERROR(CheckWritable(path + "/below"), "cannot write");
  EXPECT_ERROR(WriteFileAtomically("/dev/full", {"x"}), "No space left");
}

TEST(ThreadPoolTest, ParallelForVisitsEachIndexOnce) {
  for (const int threads : {0, 3}) {
    ThreadPool pool(threads);
    std::vector<int> visits(1000);
    for (int round = 0; round < 20; ++round) {
      pool.ParallelFor(visits.size(), [&](size_t i) { ++visits[i]; });
    }
    EXPECT_THAT(visits, testing::Each(20));
  }
}

TEST(ThreadPoolTest, FinishesItsWorkBeforeItEnds) {
  std::atomic<int> done = 0;
  {
    ThreadPool pool(2);
    for (int i = 0; i < 100; ++i) pool.Schedule([&] { ++done; });
  }
  EXPECT_EQ(done, 100);
}

TEST(RandomTest, IsSplitMix64) {
  EXPECT_EQ(RandomAt(0, 0), 0xe220a8397b1dcdafu);
  EXPECT_EQ(RandomAt(0, 1), 0x6e789e6aa1b965f4u);
}

TEST(ReportTest, EchoesDoNotNest) {
  EXPECT_EQ(OutcomeOf(Annotate(PeerFailed("why"), "step 3")), Outcome::kPeerFailed);
  EXPECT_EQ(OutcomeOf(absl::AbortedError(PeerFailed("why").message())), Outcome::kNone);
}

}  // namespace
}  // namespace gradwire
