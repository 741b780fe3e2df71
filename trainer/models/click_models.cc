#include "trainer/models/click_models.h"

#include <algorithm>
#include <map>

#include "trainer/models/builder.h"

namespace gradwire {
namespace {

using Value = ProgramBuilder::Value;
using Values = std::vector<Value>;

// Fields that a model has gained later form an extension. It has tensors and tables of its own,
// which start as zeros and come after all earlier ones, so the model as it was is a part of the new
// one and gives the same scores.
class ClickModel {
 public:
  ClickModel(const std::string& name, const v1::Program& fields)
      : model_(name), format_(fields.format()) {
    for (const v1::Input& input : fields.inputs()) {
      Fields& own = extensions_[input.extension()];
      (input.list() ? own.lists : own.numbers).push_back(model_.Input(input));
    }
  }

  // Each list has its own tables, so equal ids of two fields stay apart.
  Value Linear() {
    Values terms;
    for (const auto& [extension, fields] : extensions_) {
      for (const Value& list : fields.lists)
        terms.push_back(model_.Lookup(Table("linear." + list.name, 1, 0, extension), list));
      if (!fields.numbers.empty()) terms.push_back(ZeroLayer("wide", fields.numbers, 1, extension));
    }
    return model_.Add(Sum(model_.Concat(terms), true),
                      {model_.Parameter("wide.bias", {1}, 0).name});
  }

  Value DeepFm(int64_t width) {
    Values vectors;
    Value squares;
    // What the first layer takes from each extension.
    std::map<uint32_t, Values> features;
    for (const auto& [extension, fields] : extensions_) {
      // A new vector gets its first gradient through the earlier ones. If there are none it must
      // not start as zeros, but only so near that its pairs hardly count.
      const float bound = extension == 0 ? 0.01f : vectors.empty() ? 1e-4f : 0;
      for (const Value& list : fields.lists) {
        const auto table = Table("embedding." + list.name, width, bound, extension);
        features[extension].push_back(vectors.emplace_back(model_.Lookup(table, list)));
        // There the one list holds all the features, which interact with each other.
        if (format_ == "libsvm") squares = model_.Lookup(table, list, v1::Lookup::SUM_OF_SQUARES);
      }
    }
    Value pairs;
    if (!vectors.empty()) {
      const Value joined = model_.Concat(vectors);
      pairs = Pairs(model_.Reshape(joined, {int64_t(vectors.size()), width}), squares);
      if (features[0].size() == vectors.size()) features[0] = {joined};
    }

    Value x;
    for (const auto& [extension, fields] : extensions_) {
      Values& all = features[extension];
      all.insert(all.end(), fields.numbers.begin(), fields.numbers.end());
      x = x.name.empty() ? model_.Linear("fc1", model_.Concat(all), kFirstUnits)
                         : model_.Add(x, ZeroLayer("fc1", all, kFirstUnits, extension));
    }
    x = model_.Linear("fc3", model_.Relu(model_.Linear("fc2", model_.Relu(x), 64)), 1);
    return model_.Add(pairs.name.empty() ? Linear() : model_.Add(Linear(), pairs), x);
  }

  absl::StatusOr<v1::Program> Build(const Value& logit, float adagrad_lr) {
    if (extensions_.empty()) return absl::InvalidArgumentError("the data has no fields");
    absl::StatusOr<v1::Program> program = model_.Build(logit);
    if (!program.ok()) return program;
    const auto by_extension = [this](const auto* a, const auto* b) {
      return extension_of_[a->name()] < extension_of_[b->name()];
    };
    auto& parameters = *program->mutable_parameters();
    std::stable_sort(parameters.pointer_begin(), parameters.pointer_end(), by_extension);
    auto& tables = *program->mutable_tables();
    std::stable_sort(tables.pointer_begin(), tables.pointer_end(), by_extension);
    program->set_format(format_);
    program->set_loss("bce_with_logits");
    // Ids differ by orders of magnitude in how often they occur, so no one rate of SGD suits all.
    program->set_optimizer("adagrad");
    program->set_adagrad_lr(adagrad_lr);
    return program;
  }

 private:
  static constexpr int64_t kFirstUnits = 128;

  struct Fields {
    Values lists;
    Values numbers;
  };

  ProgramBuilder::Weight Table(const std::string& name, int64_t width, float bound,
                               uint32_t extension) {
    extension_of_[name] = extension;
    return model_.Table(name, width, bound);
  }

  // A layer with no bias, whose weight starts as zeros.
  Value ZeroLayer(const std::string& layer, const Values& inputs, int64_t units,
                  uint32_t extension) {
    const Value x = model_.Concat(inputs);
    const std::string name = extension == 0
                                 ? layer + ".weight"
                                 : absl::StrCat(layer, ".extension", extension, ".weight");
    extension_of_[name] = extension;
    return model_.Linear(x, model_.Parameter(name, {units, x.shape.empty() ? 1 : x.shape[0]}, 0));
  }

  // The sum of the dot products of every two vectors. `squares` may be their sum of squares.
  Value Pairs(const Value& stacked, Value squares) {
    if (squares.name.empty()) squares = Sum(model_.Mul(stacked, stacked), false);
    const Value sum = Sum(stacked, false);
    return model_.Mul(Sum(Subtract(model_.Mul(sum, sum), squares), true), model_.Scalar(0.5f));
  }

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
  std::map<uint32_t, Fields> extensions_;
  // By the name of a tensor or a table. One that is not here belongs to the first fields.
  std::map<std::string, uint32_t> extension_of_;
};

}  // namespace

absl::StatusOr<v1::Program> Logistic(const ModelSizes& sizes) {
  GW_ASSIGN_OR_RETURN(const v1::Program fields, sizes.fields());
  ClickModel model("logistic", fields);
  return model.Build(model.Linear(), 0.1f);
}

absl::StatusOr<v1::Program> DeepFm(const ModelSizes& sizes) {
  GW_ASSIGN_OR_RETURN(const v1::Program fields, sizes.fields());
  ClickModel model("deepfm", fields);
  return model.Build(model.DeepFm(sizes.embedding_size.value_or(16)), 0.035f);
}

}  // namespace gradwire
