// Fits y = 3x - 1 with gradients of its own. Each trainer has other points.

#include <cstdio>

#include "gradwire/client.h"

absl::Status Fit() {
  const absl::StatusOr<gradwire::ClientOptions> options =
      gradwire::ClientOptions::FromEnvironment();
  if (!options.ok()) return options.status();
  float line[2] = {0, 0};
  gradwire::ClientModel model{.tensors = {{"line", absl::MakeSpan(line)}}};
  model.hyperparameters.add_groups()->mutable_sgd()->set_lr(0.5);
  model.hyperparameters.set_average(true);
  const auto connected = gradwire::Client::Connect(*options, model);
  if (!connected.ok()) return connected.status();
  gradwire::Client& client = **connected;

  absl::Status status;
  for (int step = 0; step < 200 && status.ok(); ++step) {
    const float x = (step * 7 + options->trainer * 3) % 11 / 5.0f - 1;
    const float error = line[0] * x + line[1] - (3 * x - 1);
    const float gradient[2] = {error * x, error};
    status.Update(client.Push(0, gradient));
    status.Update(client.Wait());
  }
  status.Update(client.Finish());
  if (status.ok()) std::printf("y = %.3f x %+.3f\n", line[0], line[1]);
  return status;
}

int main() {
  const absl::Status status = Fit();
  if (!status.ok()) std::fprintf(stderr, "%s\n", status.ToString().c_str());
  return status.ok() ? 0 : 1;
}
