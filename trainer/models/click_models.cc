#include "trainer/models/click_models.h"

#include "trainer/models/builder.h"

namespace gradwire {
namespace {

using Value = ProgramBuilder::Value;
using Values = std::vector<Value>;

class ClickModel {
 public:
  ClickModel(const std::string& name, const v1::Program& fields)
      : model_(name), format_(fields.format()) {
    for (const v1::Input& input : fields.inputs()) {
      (input.list() ? lists_ : numbers_).push_back(model_.Input(input));
    }
  }

  // Each list has its own tables, so equal ids of two fields stay apart.
  Value Linear() {
    Values terms;
    terms.reserve(lists_.size() + 1);
    for (const Value& list : lists_) {
      terms.push_back(model_.Lookup(model_.Table("linear." + list.name, 1, 0), list));
    }
    if (!numbers_.empty()) {
      const Value numbers = model_.Concat(numbers_);
      const int64_t size = numbers.shape.empty() ? 1 : numbers.shape[0];
      terms.push_back(model_.Linear(numbers, model_.Parameter("wide.weight", {1, size}, 0)));
    }
    return model_.Add(Sum(model_.Concat(terms), true),
                      {model_.Parameter("wide.bias", {1}, 0).name});
  }

  Value DeepFm(int64_t width) {
    Values vectors;
    Value squares;
    for (const Value& list : lists_) {
      const ProgramBuilder::Weight table = model_.Table("embedding." + list.name, width, 0.01f);
      vectors.push_back(model_.Lookup(table, list));
      // There the one list holds all the features, which interact with each other.
      if (format_ == "libsvm") squares = model_.Lookup(table, list, v1::Lookup::SUM_OF_SQUARES);
    }
    const Value joined = model_.Concat(vectors);
    const Value stacked = model_.Reshape(joined, {int64_t(vectors.size()), width});
    if (squares.name.empty()) squares = Sum(model_.Mul(stacked, stacked), false);
    const Value sum = Sum(stacked, false);
    const Value pairs =
        model_.Mul(Sum(Subtract(model_.Mul(sum, sum), squares), true), model_.Scalar(0.5f));

    Values all = numbers_;
    all.insert(all.begin(), joined);
    Value x = model_.Relu(model_.Linear("fc1", model_.Concat(all), 128));
    x = model_.Linear("fc3", model_.Relu(model_.Linear("fc2", x, 64)), 1);
    return model_.Add(model_.Add(Linear(), pairs), x);
  }

  absl::StatusOr<v1::Program> Build(const Value& logit) {
    if (lists_.empty()) return absl::InvalidArgumentError("the data has no field of ids");
    absl::StatusOr<v1::Program> program = model_.Build(logit);
    if (!program.ok()) return program;
    program->set_format(format_);
    program->set_loss("bce_with_logits");
    return program;
  }

 private:
  // Over the first axis after the batch.
  Value Sum(const Value& x, bool keep_axis) {
    v1::Node node;
    node.mutable_reduce()->add_axes(1);
    node.mutable_reduce()->set_keep_axes(keep_axis);
    return model_.Apply(node, {x.name});
  }

  Value Subtract(const Value& a, const Value& b) {
    v1::Node node;
    node.mutable_binary()->set_function(v1::Binary::SUB);
    return model_.Apply(node, {a.name, b.name});
  }

  ProgramBuilder model_;
  const std::string format_;
  Values lists_;
  Values numbers_;
};

}  // namespace

absl::StatusOr<v1::Program> Logistic(const ModelSizes& sizes) {
  GW_ASSIGN_OR_RETURN(const v1::Program fields, sizes.fields());
  ClickModel model("logistic", fields);
  return model.Build(model.Linear());
}

absl::StatusOr<v1::Program> DeepFm(const ModelSizes& sizes) {
  GW_ASSIGN_OR_RETURN(const v1::Program fields, sizes.fields());
  ClickModel model("deepfm", fields);
  return model.Build(model.DeepFm(sizes.embedding_size.value_or(16)));
}

}  // namespace gradwire
