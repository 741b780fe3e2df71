#include "tools/launch/line_splitter.h"

#include "common/base/testing.h"

namespace gradwire {
namespace {

TEST(LineSplitterTest, GivesTheSameLinesWhereverTheBytesAreCut) {
  const std::string bytes = "one\n\n10%\r50%\rdos\r\n\rlast";
  for (size_t cut = 0; cut <= bytes.size(); ++cut) {
    LineSplitter splitter;
    std::string seen;
    for (const auto& lines : {splitter.Feed(bytes.substr(0, cut)), splitter.Feed(bytes.substr(cut)),
                              splitter.Finish()}) {
      for (const auto& line : lines) seen += line.text + (line.transient ? "~" : "|");
    }
    EXPECT_EQ(seen, "one||10%~50%~dos~dos|last|") << cut;
  }
}

TEST(LineSplitterTest, BoundsALine) {
  EXPECT_EQ(LineSplitter().Feed(std::string(2 * LineSplitter::kMaxLength + 1, 'x')).size(), 2u);
}

}  // namespace
}  // namespace gradwire
