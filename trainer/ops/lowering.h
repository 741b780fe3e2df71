#pragma once

#include <map>
#include <optional>
#include <string>

#include "absl/types/span.h"
#include "proto/program.pb.h"
#include "trainer/ops/graph.h"
#include "trainer/ops/value.h"

namespace gradwire {

struct LoweringOptions {
  int64_t rows = 1;
  // Dropout is on, and batch normalization uses and updates statistics.
  bool training = false;
  // Those statistics are added up over all trainers.
  bool global_statistics = false;
  // Of activations and of products' inputs: float32 or bf16.
  DType precision = DType::kFloat32;
  // Each sample has a weight, which multiplies the gradient of its loss.
  bool weighted = false;
};

// Checks a Program piece by piece, works out its shapes, and writes its forward instructions.
// Arithmetic on small constant ids is done at once. A piece that is refused defines no name.
class Lowering {
 public:
  explicit Lowering(LoweringOptions options = {}) : options_(options) {}

  absl::Status Add(const v1::Input& input);
  absl::Status Add(const v1::Parameter& parameter);
  absl::Status Add(const v1::Table& table);
  absl::Status Add(const v1::Constant& constant);
  absl::Status Add(const v1::Node& node);
  // All of them, with an error that names the piece.
  absl::Status Add(const v1::Program& program);

  absl::StatusOr<Value> Find(const std::string& name) const;
  // The elements, if the value is a constant of that type.
  std::optional<std::vector<int64_t>> ConstantIds(const Value& value);
  std::optional<std::vector<float>> ConstantFloats(const Value& value);

  // The rest is for the operators' rules.

  const LoweringOptions& options() const { return options_; }
  Graph& graph() { return graph_; }

  // `type`, in a buffer whose axes lie in `order`.
  static Value Placed(Value type, int buffer, const std::vector<int>& order);
  // The value with its axes in that order in memory. It is copied unless they are.
  Value Arrange(const Value& value, const std::vector<int>& order);
  Value Plain(const Value& value) { return Arrange(value, RowMajor(value.rank())); }
  // Row-major, and broadcast to a valid `shape`.
  int Expanded(const Value& value, const Shape& shape);
  absl::StatusOr<Value> Combine(Arithmetic arithmetic, const Value& a, const Value& b);
  Value Apply(Function function, const Value& value);
  Value Scalar(float number);

  int EmitCopy(const Value& from, CopyOp copy);
  // Its output is `count` ids, or floats for a ToFloatOp.
  absl::StatusOr<int> EmitIds(IdOp op, const std::vector<int>& inputs, int64_t count);

  struct Table {
    int index = 0;
    int64_t width = 0;
    bool frozen = false;
  };
  absl::StatusOr<Table> FindTable(const std::string& name) const;

  // Which parameter the value is, if it is a statistic.
  std::optional<int> StatisticOf(const Value& value) const;

 private:
  absl::Status Define(const std::string& name, const Value& value);
  absl::Status DefineBuffer(const std::string& name, Value value, Graph::Buffer buffer);

  const LoweringOptions options_;
  Graph graph_;
  std::map<std::string, Value> values_;
  std::map<std::string, Table> tables_;
  int input_count_ = 0;
  size_t folded_floats_ = 0;
  std::vector<v1::Parameter::Role> roles_;
};

}  // namespace gradwire
