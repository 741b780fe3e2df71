// Run it with `gradwire launch --pservers=0 --trainers=3 -- bazel-bin/sum_ranks`.

#include <iostream>

#include "gradwire/collective.h"

namespace gw = gradwire::collective;

absl::Status Run() {
  const auto options = gw::Options::FromEnvironment();
  if (!options.ok()) return options.status();
  const auto communicator = gw::Communicator::Connect(*options);
  if (!communicator.ok()) return communicator.status();

  const gw::Group& world = (*communicator)->world();
  int32_t sum = world.rank();
  const gw::Array array{gw::DType::kInt32, {}, &sum};
  const auto result = world.AllReduce(array, gw::ReduceOp::kSum, {.output = array}).Wait();
  if (result.ok()) std::cout << "the ranks add up to " << sum << "\n";
  return result.status();
}

int main() {
  const absl::Status status = Run();
  if (!status.ok()) std::cerr << status.message() << "\n";
  return status.ok() ? 0 : 1;
}
