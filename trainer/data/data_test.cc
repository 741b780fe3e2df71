#include <zlib.h>

#include <algorithm>
#include <filesystem>
#include <numeric>
#include <set>

#include "common/base/file.h"
#include "common/base/random.h"
#include "common/base/testing.h"
#include "trainer/data/batches.h"
#include "trainer/data/dataset.h"
#include "trainer/data/label_order.h"

namespace gradwire {
namespace {

using namespace std::string_literals;
using testing::ElementsAre;

std::vector<int64_t> Epoch(const BatchOrder& order, int64_t epoch) {
  std::vector<int64_t> rows;
  for (int64_t i = 1; i <= order.steps_per_epoch(); ++i) {
    const int64_t step = epoch * order.steps_per_epoch() + i;
    for (int64_t j = 0; j < order.SizeOf(step); ++j) rows.push_back(order.RowOf(step, j));
  }
  return rows;
}

TEST(BatchesTest, EachEpochHasEveryRowOnce) {
  for (const int64_t size : {1, 2, 3, 16, 17, 1000}) {
    std::vector<int64_t> all(size);
    std::iota(all.begin(), all.end(), 0);
    EXPECT_EQ(Epoch({size, 7, false}, 2), all);
    std::vector<int64_t> shuffled = Epoch({size, 7, true, 5}, 2);
    std::sort(shuffled.begin(), shuffled.end());
    EXPECT_EQ(shuffled, all);
  }
}

TEST(BatchesTest, TheOrderChangesWithSeedAndEpochOnly) {
  EXPECT_EQ(Epoch({100, 7, true, 1}, 0), Epoch({100, 32, true, 1}, 0));
  EXPECT_NE(Epoch({100, 7, true, 1}, 0), Epoch({100, 7, true, 1}, 1));
  EXPECT_NE(Epoch({100, 7, true, 1}, 0), Epoch({100, 7, true, 2}, 0));
}

TEST(BatchesTest, RowsStayWithinTheirWindow) {
  const std::vector<int64_t> rows = Epoch({100, 7, true, 1, 30}, 3);
  for (size_t i = 0; i < rows.size(); ++i) EXPECT_EQ(rows[i] / 30, i / 30);
  EXPECT_EQ(std::set(rows.begin(), rows.end()).size(), 100u);
  EXPECT_FALSE(std::is_sorted(rows.begin() + 90, rows.end()));
}

TEST(BatchesTest, PartsAreContiguous) {
  EXPECT_THAT(PartOf(8, 1, 3), testing::FieldsAre(3, 3));
  EXPECT_THAT(PartOf(8, 2, 3), testing::FieldsAre(6, 2));
  EXPECT_THAT(PartOf(1, 2, 3), testing::FieldsAre(1, 0));
}

// For a million rows in ten windows, of which every 250th is sampled.
bool IsSorted(bool classes, const std::function<double(int64_t row)>& label) {
  std::vector<RowLabel> sample;
  for (int64_t row = 0; row < 1'000'000; row += 250) sample.push_back({row, label(row)});
  return IsSortedByLabel(sample, classes, 1'000'000, 100'000);
}

TEST(LabelOrderTest, TellsSortedLabelsFromShuffledOnesAndFromAMildDrift) {
  for (const int64_t classes : {2, 10, 1000}) {
    EXPECT_TRUE(IsSorted(true, [=](int64_t row) { return row * classes / 1'000'000; }));
    EXPECT_FALSE(IsSorted(true, [=](int64_t row) { return RandomAt(1, row) % classes; }));
  }
  EXPECT_TRUE(IsSorted(false, [](int64_t row) { return row < 3'000; }));
  EXPECT_FALSE(IsSorted(false, [](int64_t row) { return RandomAt(1, row) % 300 == 0; }));
  EXPECT_TRUE(IsSorted(false, [](int64_t row) { return row * 0.37; }));
  EXPECT_FALSE(IsSorted(false, [](int64_t row) { return RandomAt(1, row) * 1e-19; }));
  // The rate of clicks doubles from the first day to the last.
  EXPECT_FALSE(IsSorted(
      false, [](int64_t row) { return int64_t(RandomAt(1, row) % 10'000'000) < 1'000'000 + row; }));
  EXPECT_FALSE(IsSorted(true, [](int64_t) { return 3; }));
}

struct IdxTest : testing::Test {
  void Write(const std::string& name, const std::string& bytes) {
    const std::string path = folder + "/" + name;
    ASSERT_OK(WriteAll(Must(CreateFile(path)).get(), bytes, path));
  }

  std::string Gzip(const std::string& bytes) {
    gzFile file = gzopen(TempPath("scratch.gz").c_str(), "wb");
    gzwrite(file, bytes.data(), bytes.size());
    gzclose(file);
    return Must(ReadFile(TempPath("scratch.gz")));
  }

  absl::StatusOr<Source> Open(Split split = Split::kTrain) {
    GW_ASSIGN_OR_RETURN(const Dataset dataset, Dataset::Open(folder, split));
    Reading reading;
    return dataset.Bind(spec, reading);
  }

  // The inputs of the last row, then its label.
  std::vector<float> LastRow() {
    std::vector<float> values(2);
    const absl::Span<float> input = absl::MakeSpan(values);
    const absl::Span<int64_t> no_ids;
    Sample sample{{&input, 1}, {&no_ids, 1}};
    EXPECT_OK(Must(Open())->Read(1, sample));
    values.push_back(sample.label);
    return values;
  }

  const std::string folder =
      TempPath(testing::UnitTest::GetInstance()->current_test_info()->name());
  const std::string images = "\0\0\x08\x03\0\0\0\x02\0\0\0\x01\0\0\0\x02\1\2\x33\xff"s;
  const std::string labels = "\0\0\x08\x01\0\0\0\x02\0\x02"s;
  SampleSpec spec{.inputs = {{"x", {2}}}, .outputs = 3};
};

TEST_F(IdxTest, ReadsPlainAndGzippedFilesAlike) {
  Write("train-images.idx3-ubyte", images);
  Write("train-labels-idx1-ubyte.gz", Gzip(labels));
  Write("._train-images-idx3-ubyte", "a resource fork");
  EXPECT_THAT(LastRow(), ElementsAre(0.2f, 1.0f, 2));
  const auto fingerprint = Must(Open())->fingerprint();
  Write("train-images.idx3-ubyte", Gzip(images));
  EXPECT_EQ(Must(Open())->fingerprint(), fingerprint);
  EXPECT_FALSE(Dataset::HasTestSet(folder));
}

TEST_F(IdxTest, ReadsWiderTypesAsTheyAre) {
  Write("train-images-idx2-ubyte", "\0\0\x0b\x02\0\0\0\x02\0\0\0\x02\0\0\0\0\x01\x00\xff\xfe"s);
  Write("train-labels-idx1-ubyte", "\0\0\x0d\x01\0\0\0\x02\0\0\0\0\x3f\x80\0\0"s);
  EXPECT_THAT(LastRow(), ElementsAre(256, -2, 1));
}

TEST_F(IdxTest, EveryTruncationIsNamed) {
  Write("train-labels-idx1-ubyte", labels);
  for (const std::string& whole : {images, Gzip(images)}) {
    for (size_t size = 2; size < whole.size(); ++size) {
      Write("train-images-idx3-ubyte", whole.substr(0, size));
      EXPECT_ERROR(Open(), "train-images-idx3-ubyte: it is truncated") << size;
    }
  }
}

TEST_F(IdxTest, NamesWhatElseIsWrong) {
  Write("train-images-idx3-ubyte", images);
  EXPECT_ERROR(Open(), "no train-labels-idx1-ubyte");
  Write("train-labels-idx1-ubyte", "\0\0\x08\x01\0\0\0\x02\0\x03"s);
  EXPECT_ERROR(Open(), "train-labels-idx1-ubyte: row 1: label 3 is out of range");
  Write("train-labels-idx1-ubyte", "\0\0\x08\x01\0\0\0\x01\0"s);
  EXPECT_ERROR(Open(), "it has 1 row, but");
  Write("train-labels-idx1-ubyte", labels + "x");
  EXPECT_ERROR(Open(), "holds more than");
  Write("train-labels-idx1-ubyte", "<html>");
  EXPECT_ERROR(Open(), "not an IDX file");
  Write("train-labels-idx1-ubyte", Gzip("\0\0\x08\x01\xff\xff\xff\xff"s));
  EXPECT_ERROR(Open(), "promises 4294967295 bytes");
  std::string damaged = Gzip(labels);
  damaged[damaged.size() - 6] ^= 1;
  Write("train-labels-idx1-ubyte", damaged);
  EXPECT_ERROR(Open(), "corrupt");
  Write("t10k-labels-idx1-ubyte", labels);
  EXPECT_TRUE(Dataset::HasTestSet(folder));
  EXPECT_ERROR(Open(Split::kTest), "no t10k-images");
  Write("train-labels-idx1-ubyte", labels);
  spec.inputs = {{"x", {3}}};
  EXPECT_ERROR(Open(), "shape [1, 2], but the model takes [3]");
  Write("other-train-images-idx3-ubyte", images);
  EXPECT_ERROR(Open(), "several candidates");
}

}  // namespace
}  // namespace gradwire
