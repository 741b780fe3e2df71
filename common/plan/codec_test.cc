#include "common/plan/codec.h"

#include <cmath>
#include <numeric>

#include "common/base/random.h"
#include "common/base/testing.h"

namespace gradwire {
namespace {

using testing::Each;
using testing::ElementsAre;

BlockCodec CodecFor(absl::string_view compression, int64_t size) {
  v1::Program program;
  program.add_parameters()->add_shape(size);
  const v1::Plan plan = Must(Transpile(
      program, {.block_bytes = 4 * size, .compression = Must(ParseCompression(compression))}));
  return {plan.pservers(0), plan.trainer().blocks(0)};
}

std::vector<float> AfterTravel(absl::string_view compression, std::vector<float> values) {
  const BlockCodec codec = CodecFor(compression, values.size());
  const Payload::Chunk encoded = codec.Encode(values.data());
  EXPECT_EQ(encoded.bytes.size(), codec.bytes());
  codec.Decode(encoded, values.data());
  return values;
}

TEST(CodecTest, Int8RoundsToTheNearestEvenMultipleOfItsRunsScale) {
  EXPECT_THAT(AfterTravel("int8", {254, -1, 3, 2.9f, -254}), ElementsAre(254, 0, 4, 2, -254));
  std::vector<float> values(257, 1);
  values[256] = 127e6;
  EXPECT_EQ(AfterTravel("int8", values), values);
  EXPECT_THAT(AfterTravel("int8", {0, 0}), Each(0));
  EXPECT_EQ(CodecFor("int8", 257).bytes(), 257 + 2 * 4);
}

TEST(CodecTest, TopKKeepsTheLargestOfEachRunAndTheEarlierAmongEquals) {
  EXPECT_THAT(AfterTravel("topk:0.5", {1, -2, 2, 257.5f, 2}), ElementsAre(0, -2, 2, 258, 0));
  EXPECT_THAT(AfterTravel("topk:1e-9", {1, -3, 2}), ElementsAre(0, -3, 0));
  std::vector<float> values(65536 + 100, 1);
  values[65535] = values.back() = 2;
  const std::vector<float> kept = AfterTravel("topk:0.01", values);
  EXPECT_EQ(std::accumulate(kept.begin(), kept.end(), 0.0f), 655 + 2 + 2);
  EXPECT_EQ(kept[65535] + kept.back(), 4);
}

TEST(CodecTest, NoCompressionHidesAValueThatIsNotFinite) {
  for (const char* compression : {"fp16", "bf16", "int8", "topk:0.01"}) {
    for (const float bad : {NAN, -NAN, INFINITY, -INFINITY})
      EXPECT_FALSE(std::isfinite(AfterTravel(compression, {1e30f, bad, 2})[1])) << compression;
  }
}

TEST(CodecTest, AnyBytesDecodeWithinTheBlock) {
  for (const char* compression : {"int8", "topk:1"}) {
    const BlockCodec codec = CodecFor(compression, 300);
    std::string bytes;
    while (bytes.size() < codec.bytes()) bytes += static_cast<char>(RandomAt(1, bytes.size()));
    std::vector<float> values(70'000, 5);
    codec.Decode({bytes}, values.data());
    EXPECT_EQ(std::count(values.begin() + 300, values.end(), 5), 70'000 - 300);
  }
}

TEST(CodecTest, TopKNeedsAFraction) {
  for (const char* text : {"topk", "topk:", "topk:0", "topk:1.5", "topk:nan", "topk:1%", "int4"})
    EXPECT_ERROR(ParseCompression(text), "as in topk:0.01");
}

}  // namespace
}  // namespace gradwire
