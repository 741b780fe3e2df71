#pragma once

#include <map>
#include <set>

#include "trainer/onnx/weights.h"
#include "trainer/ops/lowering.h"

namespace gradwire::onnx_io {

using Ids = std::vector<int64_t>;
// A value's name in the program.
using Name = absl::StatusOr<std::string>;

// Shape arithmetic is done while importing, with this prime in place of the batch size. So a size
// that it divides is a multiple of the batch, and any other huge one cannot be expressed.
inline constexpr int64_t kBatch = 1'099'511'627'791;

// Writes a program from ONNX nodes, for one sample. It gives the operators' converters the node at
// hand, and the means to say what it comes down to.
class Translator {
 public:
  // Unless `own_weights`, a trained initializer may turn out to be an operator's setting.
  Translator(int64_t opset, std::filesystem::path folder, bool own_weights)
      : opset_(opset), folder_(std::move(folder)), own_weights_(own_weights) {}

  absl::Status AddInput(const onnx::ValueInfoProto& input);
  absl::Status AddInitializer(Initializer initializer);
  void Begin(const onnx::NodeProto& node) { node_ = &node; }
  // Fails once the nodes have made more constants than any real model's do.
  absl::Status CheckSize() const;
  // Makes `name` the present node's output.
  void Bind(int output, const std::string& name) { names_[node_->output(output)] = name; }
  bool Knows(const std::string& onnx_name) const { return names_.contains(onnx_name); }
  // The names of the values in a sequence, by its ONNX name.
  std::vector<std::string>& Sequence(const std::string& name) { return sequences_[name]; }
  // Keeps only what the output needs, and the parameters.
  absl::StatusOr<v1::Program> Finish(const std::string& output);

  const onnx::NodeProto& node() const { return *node_; }
  int64_t opset() const { return opset_; }
  const std::filesystem::path& folder() const { return folder_; }
  // The size that the file fixes for the batch axis, or 0.
  int64_t fixed_batch() const { return fixed_batch_; }

  // Attributes.
  const onnx::AttributeProto* Attribute(absl::string_view name) const;
  int64_t Int(absl::string_view name, int64_t fallback) const;
  float Float(absl::string_view name, float fallback) const;
  std::string Text(absl::string_view name, absl::string_view fallback) const;
  Ids Ints(absl::string_view name) const;

  // Inputs. The name of one that is absent or has no elements is empty.
  bool Has(int input) const { return input < node_->input_size() && !node_->input(input).empty(); }
  std::string In(int input) const { return Has(input) ? names_.at(node_->input(input)) : ""; }
  absl::StatusOr<Value> TypeOf(const std::string& name) const;
  // Of an input that must be constant. Only Sizes may hold multiples of kBatch.
  absl::StatusOr<Ids> Sizes(int input);
  absl::StatusOr<Ids> Integers(int input);
  absl::StatusOr<float> Number(int input);
  // An input from version `since` of the operator set on, and an attribute before.
  absl::StatusOr<Ids> Moved(int input, absl::string_view attribute, int64_t since);

  Name Emit(v1::Node node, const std::vector<std::string>& inputs);
  // Emits `node` on the present node's inputs.
  Name EmitInstead(const v1::Node& node);
  Name EmitConstant(v1::Constant constant);
  Name EmitIds(const Ids& ids, const Shape& shape);
  Name EmitFloat(float value);
  Name EmitBinary(v1::Binary::Function function, const Name& a, const Name& b);
  // `sizes` may hold kBatch.
  Name EmitExpand(const Name& x, const Ids& sizes);
  Name EmitTranspose(const std::string& x, const Ids& order);
  Name EmitReshape(const Name& x, const Shape& shape, int batch_axis);

 private:
  std::string NewName();
  // Whether it comes from a Shape node, and still holds the batch size.
  bool HoldsBatchSize(const std::string& name);

  const int64_t opset_;
  const std::filesystem::path folder_;
  const bool own_weights_;
  int64_t fixed_batch_ = 0;
  // Counts the elements of the constants that are computed, and not stored in the file.
  int64_t computed_ = 0;
  const onnx::NodeProto* node_ = nullptr;
  v1::Program program_;
  Lowering lowering_;
  // By ONNX name.
  std::map<std::string, std::string> names_;
  std::map<std::string, std::vector<std::string>> sequences_;
  std::set<std::string> from_shape_;
  // Initializers that were read as an operator's setting, such as a dropout ratio.
  std::set<std::string> settings_;
};

}  // namespace gradwire::onnx_io
