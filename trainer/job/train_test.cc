#include "trainer/job/train.h"

#include <atomic>
#include <cmath>

#include "common/base/testing.h"
#include "common/tensor/safetensors.h"
#include "trainer/models/builder.h"

namespace gradwire {
namespace {

// Ten rows, of which row 7 is whatever `spoil` makes of it.
class Rows : public DataSource {
 public:
  explicit Rows(std::function<absl::Status(Sample&)> spoil) : spoil_(std::move(spoil)) {}

  int64_t size() const override { return 10; }
  absl::Status Read(int64_t row, Sample& sample) const override {
    sample.inputs[0][0] = row;
    sample.label = row % 2;
    return row == 7 ? spoil_(sample) : absl::OkStatus();
  }

 private:
  const std::function<absl::Status(Sample&)> spoil_;
};

TrainRequest Request(std::function<absl::Status(Sample&)> spoil) {
  ProgramBuilder model("line");
  model.Parameter("unused", {2}, 1);
  return {.options = {.batch_size = 4, .shuffle = false, .weight_decay = 0.5},
          .program = Must(model.Build(model.Linear("fc", model.Input("x", {1}), 2))),
          .data = std::make_shared<Rows>(std::move(spoil))};
}

absl::Status Keep(Sample&) { return absl::OkStatus(); }

TEST(TrainTest, NamesTheRowThatADataSourceGetsWrong) {
  EXPECT_ERROR(Train(Request([](Sample&) { return Invalid("unreadable"); })), "row 7: unreadable");
  EXPECT_ERROR(Train(Request([](Sample& sample) {
                 sample.label = -1;
                 return absl::OkStatus();
               })),
               "row 7: label -1 is out of range");
  EXPECT_ERROR(Train(Request([](Sample& sample) {
                 sample.inputs[0][0] = NAN;
                 return absl::OkStatus();
               })),
               "the loss is NaN or infinite at step 2");
}

TEST(TrainTest, ReadsTheNextBatchBeforeTheLastHasBeenUsed) {
  // Step 1 fails on its loss, and by then the rows of step 2 have been asked for.
  std::atomic<bool> asked = false;
  TrainRequest request = Request([&](Sample&) {
    asked = true;
    return absl::OkStatus();
  });
  request.program.mutable_parameters(1)->set_constant(3e38);
  EXPECT_ERROR(Train(request), "at step 1");
  EXPECT_TRUE(asked);
}

TEST(TrainTest, AParameterWithNoGradientDoesNotDecay) {
  std::vector<std::map<std::string, Tensor>> saved;
  for (const int steps : {0, 5}) {
    TrainRequest request = Request(Keep);
    request.options.steps = steps;
    request.options.save = TempPath("line.safetensors");
    ASSERT_OK(Train(request));
    saved.push_back(Must(ReadSafetensors(request.options.save)).tensors);
  }
  EXPECT_EQ(saved[0]["unused"].values, saved[1]["unused"].values);
  EXPECT_NE(saved[0]["fc.weight"].values, saved[1]["fc.weight"].values);
}

TEST(TrainTest, TheWeightsOutliveBadEvaluationData) {
  TrainRequest request = Request(Keep);
  request.eval_data = std::make_shared<Rows>([](Sample&) { return Invalid("unreadable"); });
  request.options.save = TempPath("kept.safetensors");
  EXPECT_ERROR(Train(request), "evaluation data: row 7");
  EXPECT_OK(ReadSafetensors(request.options.save));
}

}  // namespace
}  // namespace gradwire
