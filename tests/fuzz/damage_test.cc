// The fuzz targets on seeded damage, so that every run of the tests has some of it.

#include <google/protobuf/stubs/logging.h>

#include <random>

#include "common/base/testing.h"
#include "tests/fuzz/targets.h"

namespace gradwire {
namespace {

std::string Damage(std::string bytes, std::mt19937& random) {
  for (int edits = 1 + random() % 3; edits > 0 && !bytes.empty(); --edits) {
    const size_t at = random() % bytes.size();
    const char other = bytes[random() % bytes.size()];
    const int kind = random() % 8;
    if (kind == 0) bytes.erase(at, 1 + random() % 64);
    if (kind == 1) bytes.insert(at, 1, other);
    if (kind == 2) bytes[at] = random();
    if (kind == 3) bytes[at] = other;
    if (kind > 3) bytes[at] += random() % 2 ? 1 : -1;
  }
  return bytes;
}

TEST(DamageTest, EachReaderTakesItsSeedsAndSurvivesTheirDamage) {
  google::protobuf::SetLogHandler(nullptr);
  for (const FuzzTarget& target : FuzzTargets()) {
    SCOPED_TRACE(target.name);
    const std::vector<std::string> seeds = target.seeds(testing::TempDir());
    for (const std::string& seed : seeds) EXPECT_OK(target.run(seed, testing::TempDir()));
    std::mt19937 random(1);
    int accepted = 0, refused = 0;
    for (int i = 0; i < 1500; ++i) {
      const absl::Status status =
          target.run(Damage(seeds[i % seeds.size()], random), testing::TempDir());
      ++(status.ok() ? accepted : refused);
      EXPECT_TRUE(status.ok() || !status.message().empty());
    }
    EXPECT_GT(accepted, 0);
    EXPECT_GT(refused, 0);
  }
}

}  // namespace
}  // namespace gradwire
