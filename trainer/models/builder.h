#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "proto/program.pb.h"

namespace gradwire {

class Lowering;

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
    int64_t groups = 1;
    int64_t dilation = 1;
  };

  struct PoolOptions {
    int64_t kernel = 0;
    // `kernel` if it is not set.
    std::optional<int64_t> stride;
    int64_t padding = 0;
  };

  explicit ProgramBuilder(const std::string& name);
  ~ProgramBuilder();

  Value Input(const std::string& name, const std::vector<int64_t>& shape);
  // For one of ids, of pixels or with a vocabulary.
  Value Input(const v1::Input& input);

  // Layers with parameters of their own, NAME.weight and NAME.bias, which have the shapes and the
  // initial distribution that they have in PyTorch.
  Value Linear(const std::string& name, const Value& x, int64_t features);
  Value Conv(const std::string& name, const Value& x, const ConvOptions& options);
  // Also NAME.running_mean and NAME.running_var. The weight starts as `scale`.
  Value BatchNorm(const std::string& name, const Value& x, float scale = 1);
  // It has no bias, and starts uniform with PyTorch's variance of 1.
  Value Embedding(const std::string& name, const Value& ids, int64_t rows, int64_t features);

  // A sparse table whose rows start uniform in [-bound, bound). Its shape is [width].
  Weight Table(const std::string& name, int64_t width, float bound);
  // For one with limits, or an optimizer of its own.
  Weight Table(const v1::Table& table);
  // An input with a list of weighted ids for each sample.
  Value List(const std::string& name);
  // The rows of ids, or a list's pooled rows.
  Value Lookup(const Weight& table, const Value& ids,
               v1::Lookup::Pooling pooling = v1::Lookup::SUM);

  // A parameter that starts uniform in [-bound, bound), for layers to share.
  Weight Parameter(const std::string& name, const std::vector<int64_t>& shape, float bound);
  Value Linear(const Value& x, const Weight& weight, const std::optional<Weight>& bias = {});

  // A constant.
  Value Scalar(float number);
  Value Relu(const Value& x);
  Value Sigmoid(const Value& x);
  Value Dropout(const Value& x, float ratio);
  Value Add(const Value& a, const Value& b);
  Value Mul(const Value& a, const Value& b);
  // Along the first axis after the batch.
  Value Concat(const std::vector<Value>& values);
  Value MaxPool(const Value& x, const PoolOptions& options);
  // The mean over all axes after the channels, which leaves [channels].
  Value GlobalAveragePool(const Value& x);
  Value Flatten(const Value& x);
  // `shape` leaves out the batch axis.
  Value Reshape(const Value& x, const std::vector<int64_t>& shape);

  // Any operator of program.proto, on the values and weights of these names.
  Value Apply(v1::Node node, const std::vector<std::string>& inputs);

  absl::StatusOr<v1::Program> Build(const Value& logits) const;

 private:
  Weight AddParameter(v1::Parameter parameter, const std::string& name,
                      const std::vector<int64_t>& shape);
  // `x`, then a new layer's weights.
  std::vector<std::string> LayerInputs(const std::string& name, const Value& x,
                                       const std::vector<int64_t>& shape, bool bias);
  Value AddNode(const std::string& label, v1::Node node, const std::vector<std::string>& inputs);

  const std::unique_ptr<Lowering> lowering_;
  v1::Program program_;
  absl::Status status_;
};

}  // namespace gradwire
