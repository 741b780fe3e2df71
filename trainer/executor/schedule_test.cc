#include "trainer/executor/schedule.h"

#include "common/base/testing.h"
#include "trainer/backend/reference/reference_backend.h"
#include "trainer/models/builder.h"
#include "trainer/ops/compile.h"

namespace gradwire {
namespace {

// The arena of 20 equal layers, in activations.
double ArenaOf(bool training) {
  constexpr int64_t kRows = 64, kWidth = 32;
  ProgramBuilder model("deep");
  auto x = model.Input("x", {kWidth});
  for (int i = 0; i < 20; ++i) x = model.Relu(model.Linear(absl::StrCat("fc", i), x, kWidth));
  const Graph graph = Must(Compile(Must(model.Build(x)), {kRows, training}, Loss::kMse));
  return 1.0 * Must(MakeSchedule(graph, *NewReferenceBackend())).arena_size / kRows / kWidth;
}

TEST(ScheduleTest, BuffersAreReusedOnceTheyAreDead) {
  // A layer's input and output.
  EXPECT_EQ(ArenaOf(false), 2);
  // Each layer's output, two gradients, and the losses.
  EXPECT_LT(ArenaOf(true), 22.1);
}

}  // namespace
}  // namespace gradwire
