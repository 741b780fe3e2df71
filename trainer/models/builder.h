#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "proto/program.pb.h"

namespace gradwire {

// Writes a Program layer by layer, working out the parameters' shapes. The first mistake is kept,
// and returned by Build.
//
//   ProgramBuilder model("tiny");
//   auto x = model.Relu(model.Linear("fc1", model.Input("x", {784}), 64));
//   absl::StatusOr<v1::Program> program = model.Build(model.Linear("fc2", x, 10));
class ProgramBuilder {
 public:
  // An input or a layer's output. Its shape leaves out the batch axis.
  struct Value {
    std::string name;
    std::vector<int64_t> shape;
  };

  struct Weight {
    std::string name;
    std::vector<int64_t> shape;
  };

  struct ConvOptions {
    int64_t channels = 0;
    int64_t kernel = 0;
    int64_t stride = 1;
    int64_t padding = 0;
    bool bias = true;
  };

  struct PoolOptions {
    int64_t kernel = 0;
    // `kernel` if it is not set.
    std::optional<int64_t> stride;
    int64_t padding = 0;
  };

  explicit ProgramBuilder(const std::string& name) { program_.set_name(name); }

  Value Input(const std::string& name, const std::vector<int64_t>& shape);

  // Layers with parameters of their own, NAME.weight and NAME.bias, which have the shapes and the
  // initial distribution that they have in PyTorch.
  Value Linear(const std::string& name, const Value& x, int64_t features);
  Value Conv(const std::string& name, const Value& x, const ConvOptions& options);

  // A parameter that starts uniform in [-bound, bound), for layers to share.
  Weight Parameter(const std::string& name, const std::vector<int64_t>& shape, float bound);
  Value Linear(const Value& x, const Weight& weight, const std::optional<Weight>& bias = {});

  Value Relu(const Value& x);
  Value MaxPool(const Value& x, const PoolOptions& options);
  Value Flatten(const Value& x);

  absl::StatusOr<v1::Program> Build(const Value& logits) const;

 private:
  std::vector<Weight> LayerWeights(const std::string& name, const std::vector<int64_t>& shape,
                                   bool bias);
  Value AddNode(const std::string& label, v1::Node node, const Value& x,
                const std::vector<Weight>& weights = {});

  v1::Program program_;
  absl::Status status_;
};

}  // namespace gradwire
