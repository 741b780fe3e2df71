#include "common/process/wait_notice.h"

#include "common/base/testing.h"

namespace gradwire {
namespace {

// The seconds, out of 100, at which a notice is due.
std::vector<int> Notices(const std::function<std::string(int)>& awaited, int seconds_per_step) {
  WaitNotice notice;
  std::vector<int> due;
  for (int second = 0; second < 100; ++second) {
    if (notice.Update(absl::FromUnixSeconds(second), awaited(second), second / seconds_per_step))
      due.push_back(second);
  }
  return due;
}

TEST(WaitNoticeTest, SpeaksSoonAndThenSeldom) {
  const auto one = [](int) { return "trainer 1"; };
  EXPECT_THAT(Notices(one, 1000), testing::ElementsAre(3, 63));
  EXPECT_THAT(Notices(one, 5), testing::ElementsAre(3, 63));
  EXPECT_THAT(Notices(one, 2), testing::IsEmpty());
  EXPECT_THAT(Notices([](int second) { return second % 3 ? "trainer 1" : ""; }, 1000),
              testing::IsEmpty());
  EXPECT_THAT(Notices([](int second) { return second < 50 ? "a and b" : "b"; }, 1000),
              testing::ElementsAre(3, 50));
}

}  // namespace
}  // namespace gradwire
