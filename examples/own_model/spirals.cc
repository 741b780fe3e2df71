// A whole trainer program: it learns which of three spirals a point lies on.

#include <cmath>

#include "gradwire/gradwire.h"

class Spirals : public gradwire::DataSource {
 public:
  int64_t size() const override { return 3000; }

  absl::Status Read(int64_t row, gradwire::Sample& sample) const override {
    sample.label = row % 3;
    const double radius = 0.1 + 2.0 * row / size(), angle = 2 * radius + 2.1 * sample.label;
    sample.inputs[0][0] = radius * std::cos(angle);
    sample.inputs[0][1] = radius * std::sin(angle);
    return absl::OkStatus();
  }
};

int main(int argc, char** argv) {
  gradwire::ProgramBuilder model("spirals");
  auto x = model.Relu(model.Linear("fc1", model.Input("point", {2}), 64));
  x = model.Relu(model.Linear("fc2", x, 64));

  gradwire::Job job;
  job.program = model.Build(model.Linear("fc3", x, 3));
  job.data = job.eval_data = std::make_shared<Spirals>();
  job.options = {.epochs = 10, .lr = 0.1f, .momentum = 0.9f};
  return gradwire::TrainerMain(argc, argv, job);
}
